"""Runs the cases of a suite on a target, and gives a result for each."""

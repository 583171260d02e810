"""Repeats each operator of a running model on the CPU, and compares. Of other packages it needs torch and NumPy."""

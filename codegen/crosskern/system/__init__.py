"""Plumbing that every other package shares: worker processes, signals, files and text."""

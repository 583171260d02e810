"""Test suites on disk: their model, their cases and what they expect."""

"""Measures how far rounding alone can move a model's results, on the imported graph and never on generated code."""

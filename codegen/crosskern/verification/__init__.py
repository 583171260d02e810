"""Suites, the comparison of arrays, and running suites on targets."""

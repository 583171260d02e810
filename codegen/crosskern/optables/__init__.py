"""Runs tables of single-operator test cases, in the format of CANN's ops-test-kit."""

"""Suites that are made from a runtime, and the checksums that they carry."""

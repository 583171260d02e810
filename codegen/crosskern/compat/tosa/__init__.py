"""The module for TOSA's test runner."""

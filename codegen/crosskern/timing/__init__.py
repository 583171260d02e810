"""Benchmarks and per-layer profiles."""

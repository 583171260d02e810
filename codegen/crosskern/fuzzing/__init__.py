"""Generates random models, and compares each with its format's own runtime."""

"""Finds the layer at which a build goes wrong, and says why."""

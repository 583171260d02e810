"""Finds where quantisation loses accuracy, by comparing a model's layers with those of the float model."""

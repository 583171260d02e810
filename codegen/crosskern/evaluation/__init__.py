"""Accuracy over a data set: labels, the runs on each target, the figures and their thresholds."""

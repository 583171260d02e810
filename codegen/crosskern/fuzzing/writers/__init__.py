"""Writes model files in the formats whose own packages have no lightweight writer."""

"""Random models, each compared with its format's own runtime."""

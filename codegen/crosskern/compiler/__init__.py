"""From a model to a C++ project."""

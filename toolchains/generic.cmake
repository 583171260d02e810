# Portable C++ for the host, with its default compiler.

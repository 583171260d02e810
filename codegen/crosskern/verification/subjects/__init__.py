"""The kinds of thing that can be verified, one module each."""

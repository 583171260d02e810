"""Shrinks a failing suite to the fewest layers that fail in the same way."""

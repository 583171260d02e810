# Only its place matters.

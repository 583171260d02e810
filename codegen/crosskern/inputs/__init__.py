"""Values for a model's inputs: seeded, or from the user's files."""

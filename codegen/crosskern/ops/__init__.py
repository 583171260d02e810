"""The operator library: what every importer builds its graph from."""

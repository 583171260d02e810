"""Reports results on the terminal, and as JUnit, JSON, CSV, HTML and traces."""

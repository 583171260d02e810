"""Other runtimes: as systems under test, as references, and as the peers of benchmarks."""

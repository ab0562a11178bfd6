"""A device with no weights, for tests and benchmarks."""

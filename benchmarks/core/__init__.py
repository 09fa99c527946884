"""The workload of the `core` benchmark, and the two ways of running it."""

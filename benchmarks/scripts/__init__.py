"""Training scripts as users write them, for the benchmarks of `tune` and `compare`."""

"""Builds checkpoints with random weights, offline, for the benchmarks and the tests."""

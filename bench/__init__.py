"""Benchmarks. See docs/performance.md."""

"""The benchmarks, which `python -m bench` runs and docs/performance.md describes."""

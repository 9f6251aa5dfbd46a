"""The benchmarks themselves.

Each module that `python -m bench` names has a coroutine `run`, which takes the command line's
options and returns the figures. It runs on the main thread of that process. Code that two suites
need belongs in `bench.harness`.
"""

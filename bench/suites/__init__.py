"""The benchmarks. Each module that `python -m bench` names has a coroutine `run`."""

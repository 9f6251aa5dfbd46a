"""Keeps torch's idle threads off the cores. The main thread calls this before torch is imported."""

import os


def shorten_spin() -> None:
    """Let torch's threads sleep soon after each operation, unless the user has set that time.

    They would otherwise spin for milliseconds, on cores that the C kernels' threads need.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

"""Keeps the process's resident memory near what the budget counts. It runs on the event loop."""

import ctypes
from contextlib import suppress
from typing import Any

import anyio

from engine._runtime.memory import MemoryBudget
from engine._runtime.shared_cache import SharedCache
from media import Pool

_MIN_TRIM_BYTES = 32 << 20


class ResidentMemory:
    """Bounds the memory that no request holds: the cache of media, and the C library's heap."""

    def __init__(self, budget: MemoryBudget, cache: SharedCache[Any], pool: Pool) -> None:
        self._budget = budget
        self._cache = cache
        self._pool = pool
        self._ceiling = max(budget.capacity, cache.values.maxsize)
        self._freed_bytes = 0  # This is an upper bound on what was freed since the last trim.
        self._trim_due = anyio.Event()
        budget.on_change = self._on_budget_change

    async def run(self) -> None:
        """Trim the heap in a worker whenever that is due, until cancelled."""
        while True:
            await self._trim_due.wait()
            self._trim_due = anyio.Event()
            self._freed_bytes = 0
            await self._pool.run(trim_heap)

    def _on_budget_change(self, change: int) -> None:
        """Evict cached media until it fits beside the requests, and ask for a trim if need be."""
        cached = self._cache.values
        size_before = cached.currsize
        while cached and cached.currsize + self._budget.used > self._ceiling:
            cached.popitem()
        self._freed_bytes += int(size_before - cached.currsize)
        self._freed_bytes += abs(change)  # Growing frees memory too, as it moves a buffer.
        # It trims only when that could matter, as whatever is trimmed must be faulted in again.
        max_resident = self._freed_bytes + cached.currsize + self._budget.used
        if self._freed_bytes > _MIN_TRIM_BYTES and max_resident > self._ceiling:
            self._trim_due.set()


def trim_heap() -> None:
    """Give freed memory back to the system. Any thread may call this.

    glibc keeps what each thread has freed for that thread, which can be hundreds of MiB.
    """
    with suppress(AttributeError, OSError):  # Another C library has no such function.
        ctypes.CDLL(None).malloc_trim(0)

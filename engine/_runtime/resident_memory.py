"""Keeps the process's resident memory near what the budget counts."""

import ctypes
from contextlib import suppress
from typing import Any

import anyio

from engine._runtime.memory import MemoryBudget
from engine._runtime.shared_cache import SharedCache
from media import Pool

_LEAST_TRIM = 32 << 20


class Resident:
    """Two things keep memory that no request holds: the cache of media, and the C library."""

    def __init__(self, budget: MemoryBudget, cache: SharedCache[Any], pool: Pool) -> None:
        self._budget, self._cache, self._pool = budget, cache, pool
        self._ceiling = max(budget.capacity, cache.values.maxsize)
        self._freed = 0  # at most, since the last trim
        self._due = anyio.Event()
        budget.on_change = self._changed

    def _changed(self, change: int) -> None:
        values = self._cache.values
        before = values.currsize
        while values and values.currsize + self._budget.used > self._ceiling:
            values.popitem()
        self._freed += int(before - values.currsize) + abs(change)  # growing moves a buffer
        # Only when it could matter: whatever is trimmed must be faulted in again.
        at_most = self._freed + values.currsize + self._budget.used
        if self._freed > _LEAST_TRIM and at_most > self._ceiling:
            self._due.set()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due, self._freed = anyio.Event(), 0
            await self._pool.run(trim_heap)


def trim_heap() -> None:
    """glibc keeps what each thread has freed for that thread, which can be hundreds of MiB."""
    with suppress(AttributeError, OSError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)

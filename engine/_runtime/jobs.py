"""Runs blocking work on media or a long text in a pool, with memory that is reserved for it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import media
from engine._runtime.memory import Hold, MemoryBudget
from engine._runtime.metrics import Metrics

T = TypeVar("T")


class HeldJobs:
    """Owned by the event loop."""

    def __init__(self, budget: MemoryBudget, metrics: Metrics) -> None:
        self._budget, self._metrics = budget, metrics
        self._call_soon = media.loop_caller()

    async def reserve(self, size: int, held: ExitStack) -> Hold:
        with self._metrics.stage("wait"):
            hold = await self._budget.work(size)
        held.callback(hold.release)
        return hold

    async def run(self, work: Callable[[], T], hold: Hold, pool: media.Pool) -> T:
        """Even if cancelled, `hold` stays whole until the worker has stopped."""
        unpin, duty = hold.pin(), threading.Lock()  # whichever side takes it unpins

        def job() -> T:
            if not duty.acquire(blocking=False):
                raise RuntimeError("cancelled before it started")
            try:
                return work()
            finally:
                self._call_soon(unpin)

        try:
            return await pool.run(job)
        finally:
            if duty.acquire(blocking=False):
                unpin()

"""Runs blocking work on media or a long text in a pool, with memory that is reserved for it.

It is called on the event loop.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import media
from engine._runtime.memory import Hold, MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.stage_timer import in_stage

T = TypeVar("T")


class ReservedJobs:
    """Reserves memory for pool jobs, and keeps it reserved for as long as a worker uses it."""

    def __init__(self, memory: MemoryBudget, metrics: Metrics) -> None:
        self._memory = memory
        self._metrics = metrics
        self._call_soon = media.loop_caller()

    async def reserve(self, size: int, reservations: ExitStack) -> Hold:
        """Wait for `size` bytes, which closing `reservations` releases."""
        with self._metrics.time_media_stage("wait"), in_stage("queue"):
            hold = await self._memory.reserve_work(size)
        reservations.callback(hold.release)
        return hold

    async def run(self, work: Callable[[], T], hold: Hold, pool: media.Pool) -> T:
        """Run the work in the pool. Even if cancelled, `hold` stays whole until the work stops."""
        unpin = hold.pin()
        # A worker may start the job just as the caller is cancelled. This lock is never released,
        # so exactly one of them takes it, and that one unpins.
        claim = threading.Lock()

        def job() -> T:
            if not claim.acquire(blocking=False):
                raise RuntimeError("cancelled before it started")
            try:
                return work()
            finally:
                self._call_soon(unpin)

        try:
            return await pool.run(job)
        finally:
            if claim.acquire(blocking=False):
                unpin()

"""Notices a scheduler thread that has work but is stuck. It runs on the event loop."""

import time

import anyio

from engine._runtime.metrics import Metrics
from engine._runtime.scheduler_thread import SchedulerThread

_TICK_SECONDS = 0.1


async def wait_until_stalled(thread: SchedulerThread, timeout: float, metrics: Metrics) -> None:
    """Return once the thread has worked for `timeout` seconds without progress.

    Meanwhile, record how late the event loop runs each tick.
    """
    last_progress = thread.progress
    stalled_seconds = 0.0
    while stalled_seconds < timeout:
        before = time.monotonic()
        await anyio.sleep(_TICK_SECONDS)
        metrics.loop_lag.observe(max(0, time.monotonic() - before - _TICK_SECONDS))
        if thread.working and thread.progress == last_progress:
            # Ticks are counted, not the clock, so that a suspended process does not wake up dead.
            stalled_seconds += _TICK_SECONDS
        else:
            stalled_seconds = 0
        last_progress = thread.progress

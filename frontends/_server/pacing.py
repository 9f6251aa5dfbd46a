"""Spaces out the start of new HTTP requests, so that the event loop stays responsive.

It runs on that loop.
"""

import time

import anyio
import anyio.lowlevel

_SHORT_ITERATION_SECONDS = 0.0003
_NUM_SHORT_ITERATIONS = 6
# With a higher limit, a loop that streams keep busy would admit too few requests a second.
_MAX_ITERATIONS = 16


class RequestPacer:
    """Admits one request at a time, each after a few short iterations of the event loop.

    A burst of new requests queues here, so iterations stay short for the streams that are running
    and for health checks.
    """

    def __init__(self) -> None:
        self._lock = anyio.Lock()

    async def wait(self) -> None:
        """Wait until the next request may start."""
        async with self._lock:
            num_short = 0
            for _ in range(_MAX_ITERATIONS):
                start_time = time.monotonic()
                await anyio.lowlevel.checkpoint()
                if time.monotonic() - start_time < _SHORT_ITERATION_SECONDS:
                    num_short += 1
                if num_short == _NUM_SHORT_ITERATIONS:
                    return

"""Coordinates the inputs of one call to `embed` or `rerank`. It runs on the event loop.

Each input is a request of its own. Together they load their shared text and media once, take only
a share of each pool, and wait for one another's memory instead of being refused because of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import anyio

from engine._api.errors import OverloadedError, TooLargeError
from engine._models.long_text import WindowCache
from engine._runtime.memory import Hold

if TYPE_CHECKING:
    from engine._inputs.media.plan import PlannedPart


class Siblings:
    """What the inputs of one call share.

    The first `num_shared_parts` media parts are the same in every input. `memory` counts their
    files, and the cached tokens of the shared text.
    """

    def __init__(self, num_shared_parts: int, memory: Hold) -> None:
        self.num_shared_parts = num_shared_parts
        self.memory = memory
        self.windows = WindowCache()
        # Both go by a shared part's index. An input holds the lock while it fetches the part.
        self.planned_parts: dict[int, PlannedPart] = {}
        self.part_locks = defaultdict[int, anyio.Lock](anyio.Lock)
        self._pool_shares: dict[object, anyio.Semaphore] = {}
        self._entrance = anyio.Lock(fast_acquire=True)  # An input that runs alone holds it.
        self._num_entered = 0
        self._sibling_left = anyio.Event()

    def pool_share(self, pool: object, max_jobs: int) -> anyio.Semaphore:
        """Return the semaphore that bounds all inputs' jobs in that pool."""
        if pool not in self._pool_shares:
            self._pool_shares[pool] = anyio.Semaphore(max_jobs, fast_acquire=True)
        return self._pool_shares[pool]

    def keep_windows(self) -> None:
        """Keep the first input's tokens for the others, if there is memory for them."""
        self.windows.recording = False
        try:
            self.memory.add(self.windows.nbytes)
        except (OverloadedError, TooLargeError):
            self.windows.windows.clear()

    async def enter(self) -> None:
        """Count one more input as holding memory, once no other needs to be alone."""
        async with self._entrance:
            self._num_entered += 1

    def leave(self) -> None:
        """Count one input less as holding memory."""
        self._num_entered -= 1
        self._sibling_left.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Run the block of an input that has entered, while its siblings hold no memory.

        Nothing is shared meanwhile, so the input fares just as it would in a call of its own.
        """
        # It leaves while it waits, or two inputs that both need to be alone would wait for ever.
        self.leave()
        try:
            await self._entrance.acquire()
        finally:  # Even if it is cancelled, its caller will call `leave` once more.
            self._num_entered += 1
        try:
            while self._num_entered > 1:
                self._sibling_left = anyio.Event()
                await self._sibling_left.wait()
            with self._sharing_nothing():
                yield
        finally:
            self._entrance.release()

    @contextmanager
    def _sharing_nothing(self) -> Iterator[None]:
        num_shared_parts = self.num_shared_parts
        self.num_shared_parts = 0
        self.planned_parts.clear()
        self.windows.windows.clear()
        self.memory.release()
        try:
            yield
        finally:
            self.num_shared_parts = num_shared_parts


current_siblings: ContextVar[Siblings | None] = ContextVar("foveal_siblings", default=None)


def current_window_cache() -> WindowCache | None:
    """Return the tokens of long text that the calling input shares with its siblings, if any."""
    siblings = current_siblings.get()
    return siblings.windows if siblings else None

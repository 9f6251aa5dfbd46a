"""Coordinates the inputs of one call to `embed` or `rerank`. Owned by the event loop.

Each input is a request of its own. Together they load their shared text and media once, take only
a share of each pool, and wait for one another's memory instead of being refused because of it.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio

from engine._api.errors import OverloadedError, TooLargeError
from engine._models.long_text import WindowCache
from engine._runtime.memory import Hold

T = TypeVar("T")
Charge = Callable[[int], None]  # counts so many more bytes


class Siblings:
    """The first `shared_parts` media parts are the same in every input. `hold` counts them."""

    def __init__(self, shared_parts: int, hold: Hold) -> None:
        self.shared_parts = shared_parts
        self.windows = WindowCache()
        self._hold = hold
        self._loaded: dict[int, Any] = {}
        self._loading = defaultdict[int, anyio.Lock](anyio.Lock)
        self._pool_shares: dict[object, anyio.Semaphore] = {}
        self._gate = anyio.Lock(fast_acquire=True)
        self._in_flight = 0
        self._one_left = anyio.Event()

    def pool_share(self, pool: object, jobs: int) -> anyio.Semaphore:
        """Return the semaphore that bounds all inputs' jobs in that pool."""
        if pool not in self._pool_shares:
            self._pool_shares[pool] = anyio.Semaphore(jobs, fast_acquire=True)
        return self._pool_shares[pool]

    async def load_once(self, part: int, load: Callable[[Charge], Awaitable[T]]) -> T:
        """Return the result of `load` for a shared part. Only the first input calls it."""
        async with self._loading[part]:
            if part not in self._loaded:
                self._loaded[part] = await load(self._hold.add)
            result: T = self._loaded[part]
            return result

    def keep_windows(self) -> None:
        """Keep the first input's tokens for the others, if there is memory for them."""
        self.windows.recording = False
        try:
            self._hold.add(self.windows.nbytes)
        except (OverloadedError, TooLargeError):
            self.windows.windows.clear()

    async def enter(self) -> None:
        """Count one more input as holding memory, once no other needs to be alone."""
        async with self._gate:
            self._in_flight += 1

    def leave(self) -> None:
        self._in_flight -= 1
        self._one_left.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Run the block of an input that has entered, while its siblings hold no memory.

        Nothing is shared meanwhile, so the input fares just as it would in a call of its own.
        """
        self.leave()
        try:
            await self._gate.acquire()
        except BaseException:
            self._in_flight += 1
            raise
        try:
            self._in_flight += 1
            while self._in_flight > 1:
                self._one_left = anyio.Event()
                await self._one_left.wait()
            with self._sharing_nothing():
                yield
        finally:
            self._gate.release()

    @contextmanager
    def _sharing_nothing(self) -> Iterator[None]:
        shared_parts = self.shared_parts
        self.shared_parts = 0
        self._loaded.clear()
        self.windows.windows.clear()
        self._hold.release()
        try:
            yield
        finally:
            self.shared_parts = shared_parts


current_siblings: ContextVar[Siblings | None] = ContextVar("foveal_siblings", default=None)

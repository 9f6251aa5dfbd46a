"""An LRU cache whose concurrent misses share one load. It runs on the event loop."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio
from anyio.abc import TaskGroup
from cachetools import LRUCache

V = TypeVar("V")


class _Load(Generic[V]):
    """A load in progress. Once it is done, a waiter finds either its `value` or its `error`."""

    value: V

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.done = anyio.Event()
        self.error: Exception | None = None
        self.num_waiters = 0


class SharedCache(Generic[V]):
    """Holds values by their hashes, up to `capacity` as measured by `size_of`.

    A load runs in `tasks`, not in the caller that started it. So cancelling that caller leaves it
    running for the others, and it is cancelled only when its last waiter leaves.
    """

    def __init__(self, capacity: int, size_of: Callable[[V], int], tasks: TaskGroup) -> None:
        self.values = LRUCache[str, V](capacity, size_of)
        self.num_hits = 0
        self.num_loads = 0
        self._tasks = tasks
        self._loading: dict[str, _Load[V]] = {}

    async def get(self, value_hash: str, make: Callable[[], Awaitable[V]]) -> V:
        """Return the cached value, or wait for the load in progress, or start one with `make`."""
        value = self.values.get(value_hash)
        if value is not None:
            self.num_hits += 1
            return value
        load = self._loading.get(value_hash)
        if load is None:
            load = _Load()
            self._loading[value_hash] = load
            self._tasks.start_soon(self._run, value_hash, load, make)
        load.num_waiters += 1
        try:
            await load.done.wait()
        finally:
            load.num_waiters -= 1
            if not load.num_waiters:
                load.scope.cancel()
                # It is forgotten at once, so that no newcomer joins a cancelled load.
                self._forget(value_hash, load)
        if load.error is not None:
            raise load.error
        return load.value

    async def _run(self, value_hash: str, load: _Load[V], make: Callable[[], Awaitable[V]]) -> None:
        with load.scope:
            try:
                load.value = await make()
                self.num_loads += 1
                if self.values.getsizeof(load.value) <= self.values.maxsize:
                    self.values[value_hash] = load.value
            except Exception as error:
                load.error = error
        self._forget(value_hash, load)
        load.done.set()

    def _forget(self, value_hash: str, load: _Load[V]) -> None:
        if self._loading.get(value_hash) is load:  # A newer load may have taken its place.
            del self._loading[value_hash]

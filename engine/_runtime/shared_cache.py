"""A cache on the event loop whose concurrent misses share one load."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio
from anyio.abc import TaskGroup
from cachetools import LRUCache

V = TypeVar("V")


class _Load(Generic[V]):
    value: V

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.done = anyio.Event()
        self.error: Exception | None = None
        self.waiters = 0


class SharedCache(Generic[V]):
    """A load runs in `tasks`, not in its first caller, and ends when the last one leaves."""

    def __init__(self, capacity: int, size: Callable[[V], int], tasks: TaskGroup) -> None:
        self.values = LRUCache[str, V](capacity, size)
        self.loads = self.hits = 0
        self._tasks = tasks
        self._loading: dict[str, _Load[V]] = {}

    async def get(self, key: str, make: Callable[[], Awaitable[V]]) -> V:
        if (value := self.values.get(key)) is not None:
            self.hits += 1
            return value
        if key not in self._loading:
            self._loading[key] = _Load()
            self._tasks.start_soon(self._run, key, self._loading[key], make)
        load = self._loading[key]
        load.waiters += 1
        try:
            await load.done.wait()
        finally:
            load.waiters -= 1
            if not load.waiters:
                load.scope.cancel()
                self._forget(key, load)  # now, so that no newcomer joins a cancelled load
        if load.error is not None:
            raise load.error
        return load.value

    async def _run(self, key: str, load: _Load[V], make: Callable[[], Awaitable[V]]) -> None:
        with load.scope:
            try:
                load.value = await make()
                self.loads += 1
                if self.values.getsizeof(load.value) <= self.values.maxsize:
                    self.values[key] = load.value
            except Exception as error:
                load.error = error
        self._forget(key, load)
        load.done.set()

    def _forget(self, key: str, load: _Load[V]) -> None:
        if self._loading.get(key) is load:
            del self._loading[key]

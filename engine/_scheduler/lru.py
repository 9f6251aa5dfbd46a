"""A cache bounded in bytes."""

from collections import OrderedDict
from typing import Generic, TypeVar

V = TypeVar("V")


class Lru(Generic[V]):
    """For one owner. Eviction only drops a reference: whoever still holds a value keeps it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[str, tuple[V, int]] = OrderedDict()
        self.bytes = 0
        self.hits = 0

    def get(self, key: str) -> V | None:
        if key not in self._entries:
            return None
        self.hits += 1
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: str, value: V, size: int) -> None:
        if size > self._capacity or key in self._entries:
            return
        self._entries[key] = (value, size)
        self.bytes += size
        while self.bytes > self._capacity:
            _, (_, freed) = self._entries.popitem(last=False)
            self.bytes -= freed

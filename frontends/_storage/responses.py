"""Keeps one tenant's responses in memory, within a size and an age. Any thread may use it.

A response holds its whole conversation, so it can be continued after the earlier ones have gone.
Those of one conversation share their items, so each frame is kept and counted once.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

_BYTES_PER_VALUE = 80
_BYTES_PER_ITEM = 320  # An item takes these beside its fields, with its place in the index.
_BYTES_PER_REFERENCE = 8
_BYTES_PER_RESPONSE = 1024


@dataclass(eq=False, slots=True)
class Item:
    """An item of a conversation, as a request would send it. Its fields must not be changed."""

    fields: dict[str, Any]
    num_bytes: int
    ref_count: int = 0

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Item":
        """Return an item with these fields, which must include an id."""
        return cls(fields, _BYTES_PER_ITEM + _size_of(fields))


class StoredResponse(msgspec.Struct, frozen=True):
    """A response with what the model saw and wrote. `body` is None until it has ended."""

    inputs: Sequence[Item]
    expires_at: float
    outputs: Sequence[Item] = ()
    body: bytes | None = None

    @property
    def items(self) -> list[Item]:
        return [*self.inputs, *self.outputs]

    @property
    def own_bytes(self) -> int:
        """Return the memory that it takes apart from its items."""
        references = _BYTES_PER_REFERENCE * len(self.inputs)
        return _BYTES_PER_RESPONSE + references + len(self.body or b"")


class _SavedResponse(msgspec.Struct, frozen=True):
    """A response in a snapshot. Its inputs and outputs are positions among the snapshot's items."""

    id: str
    inputs: list[int]
    outputs: list[int]
    expires_at: float
    body: bytes


class Snapshot(msgspec.Struct, frozen=True):
    """A store's content as plain data, in which a shared item still stands only once."""

    items: list[dict[str, Any]]
    responses: list[_SavedResponse]


class ResponseStore:
    """Holds responses by their ids. When it is full, the oldest ones go first.

    `id_tag` ends the random part of each id that is made for this store, and names its replica.
    """

    def __init__(self, max_bytes: int, max_seconds: float, id_tag: str = "") -> None:
        self.id_tag = id_tag
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._max_seconds = max_seconds
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        # A client that sends an item again makes a copy with the same id. The newest is last.
        self._copies_by_id: dict[str, dict[Item, None]] = {}
        self._lock = threading.RLock()

    def get(self, response_id: str) -> StoredResponse | None:
        """Return the response if it has ended, and has neither expired nor been evicted."""
        with self._lock:
            self.remove_expired()
            response = self._responses.get(response_id)
        return response if response and response.body else None

    def get_item(self, item_id: str) -> Item | None:
        """Return the item if any stored response still has it."""
        with self._lock:
            self.remove_expired()
            copies = self._copies_by_id.get(item_id, {})
            return next(reversed(copies), None)

    def begin(self, response_id: str, inputs: Sequence[Item]) -> bool:
        """Store a running response's input. Return False if that is larger than the whole store."""
        return self._put(response_id, StoredResponse(inputs, time.monotonic() + self._max_seconds))

    def finish(self, response_id: str, outputs: Sequence[Item], body: bytes) -> bool:
        """Complete a response. Return False if it has been evicted meanwhile, or is too large."""
        with self._lock:
            begun = self._responses.get(response_id)
            if begun is None:
                return False
            expires_at = time.monotonic() + self._max_seconds
            return self._put(response_id, StoredResponse(begun.inputs, expires_at, outputs, body))

    def abandon(self, response_id: str) -> None:
        """Remove a response, unless it has ended."""
        with self._lock:
            response = self._responses.get(response_id)
            if response and response.body is None:
                self.remove(response_id)

    def remove(self, response_id: str) -> None:
        """Remove a response, and those of its items that no other has."""
        with self._lock:
            response = self._responses.pop(response_id, None)
            if response is None:
                return
            self.num_bytes -= response.own_bytes
            for item in response.items:
                item.ref_count -= 1
                if item.ref_count == 0:
                    self.num_bytes -= item.num_bytes
                    copies = self._copies_by_id[item.fields["id"]]
                    del copies[item]
                    if not copies:
                        del self._copies_by_id[item.fields["id"]]

    def remove_expired(self) -> None:
        """Remove the responses that have reached their age."""
        now = time.monotonic()
        with self._lock:
            while self._responses and next(iter(self._responses.values())).expires_at <= now:
                self.remove(next(iter(self._responses)))

    def snapshot(self) -> Snapshot:
        """Return the responses that have ended, for another process of this machine to restore."""
        positions: dict[Item, int] = {}

        def positions_of(items: Sequence[Item]) -> list[int]:
            return [positions.setdefault(item, len(positions)) for item in items]

        with self._lock:
            responses = [
                _SavedResponse(
                    response_id,
                    positions_of(response.inputs),
                    positions_of(response.outputs),
                    response.expires_at,
                    response.body,
                )
                for response_id, response in self._responses.items()
                if response.body is not None
            ]
        return Snapshot([item.fields for item in positions], responses)

    def restore(self, snapshot: Snapshot) -> None:
        """Add the responses of a snapshot, each with the age that it has reached."""
        items = [Item.of(fields) for fields in snapshot.items]
        for saved in snapshot.responses:
            inputs = [items[position] for position in saved.inputs]
            outputs = [items[position] for position in saved.outputs]
            self._put(saved.id, StoredResponse(inputs, saved.expires_at, outputs, saved.body))

    def _put(self, response_id: str, response: StoredResponse) -> bool:
        items = response.items
        with self._lock:
            self.remove(response_id)
            if response.own_bytes + sum(item.num_bytes for item in set(items)) > self.max_bytes:
                return False
            self._responses[response_id] = response
            self.num_bytes += response.own_bytes
            for item in items:
                if item.ref_count == 0:
                    self.num_bytes += item.num_bytes
                    self._copies_by_id.setdefault(item.fields["id"], {})[item] = None
                item.ref_count += 1
            while self.num_bytes > self.max_bytes:
                self.remove(next(iter(self._responses)))
        return True


def _size_of(value: object) -> int:
    """Return about as many bytes as a JSON value takes in Python."""
    if isinstance(value, str):
        return _BYTES_PER_VALUE + len(value) * (1 if value.isascii() else 4)
    if isinstance(value, dict):
        return 3 * _BYTES_PER_VALUE + sum(map(_size_of, value)) + sum(map(_size_of, value.values()))
    if isinstance(value, list):
        return _BYTES_PER_VALUE + sum(map(_size_of, value))
    return _BYTES_PER_VALUE

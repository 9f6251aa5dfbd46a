"""Who holds which blocks of the cache, and which can be found again by their content."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Reference counts for the blocks of the cache. Owned by the scheduler thread.

    An entry is a block, or several that come and go together, and is known by its first. One that
    nobody holds keeps its key until its memory is needed, oldest first.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.in_use = capacity, 0
        # A stack: taking the block last used touches as few new pages as possible.
        self._blank = array("i", reversed(range(capacity)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: dict[int, int] = {}
        self._several: dict[int, array[int]] = {}
        self._by_key: dict[str, int] = {}
        self._keys: dict[int, str] = {}

    @property
    def cached(self) -> int:
        """Blocks that nobody holds, kept for their content."""
        return self.capacity - self.in_use - len(self._blank)

    def get(self, key: str) -> int | None:
        return self._by_key.get(key)

    def find(self, keys: Iterable[str]) -> list[int]:
        """The entries of the longest run of `keys` that is present, without taking them."""
        found = []
        for key in keys:
            if key not in self._by_key:
                break
            found.append(self._by_key[key])
        return found

    def blocks_of(self, entry: int) -> Sequence[int]:
        return self._several.get(entry) or (entry,)

    def has_room(self, fresh: int, shared: Iterable[int] = ()) -> bool:
        """For that many new blocks, once the `shared` entries are held."""
        woken = sum(len(self.blocks_of(entry)) for entry in shared if entry in self._idle)
        return fresh + woken <= self.capacity - self.in_use

    def hold(self, entries: Iterable[int]) -> None:
        for entry in entries:
            if entry in self._idle:
                del self._idle[entry]
                self.in_use += len(self.blocks_of(entry))
            self._holders[entry] = self._holders.get(entry, 0) + 1

    def take(self, entries: int, size: int = 1) -> "array[int]":
        """The blocks of new entries, for which there must be room."""
        count = entries * size
        while len(self._blank) < count:
            self._clear(next(iter(self._idle)))
        blocks = self._blank[: -count - 1 : -1]
        del self._blank[len(self._blank) - count :]
        self.in_use += count
        self._holders.update(dict.fromkeys(blocks[::size], 1))
        if size > 1:
            self._several.update({blocks[n]: blocks[n : n + size] for n in range(0, count, size)})
        return blocks

    def publish(self, entry: int, key: str) -> None:
        """Let others find an entry that will not change again. It replaces an idle twin."""
        self.forget(key)
        if self._by_key.setdefault(key, entry) == entry:
            self._keys[entry] = key

    def forget(self, key: str) -> None:
        """Unless somebody holds it."""
        if (entry := self._by_key.get(key, -1)) in self._idle:
            self._clear(entry)

    def release(self, entries: Sequence[int], valued: bool = True) -> None:
        """What is not `valued` is the first to make room."""
        # Last first, so that a prefix outlives what follows it, which is useless without it.
        for entry in reversed(entries):
            self._holders[entry] -= 1
            if self._holders[entry]:
                continue
            del self._holders[entry]
            self.in_use -= len(self.blocks_of(entry))
            self._idle[entry] = None
            if entry not in self._keys:
                self._clear(entry)
            elif not valued:
                self._idle.move_to_end(entry, last=False)

    def _clear(self, entry: int) -> None:
        del self._idle[entry]
        if entry in self._keys:
            del self._by_key[self._keys.pop(entry)]
        self._blank.extend(self.blocks_of(entry))
        self._several.pop(entry, None)

"""Who holds which KV block, and which full blocks can be found again by their content."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Reference counts for the blocks of the KV cache. Owned by the scheduler thread.

    A block that nobody holds keeps its key until its memory is needed, oldest first.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # A stack: taking the block last used touches as few new pages as possible.
        self._blank = list(reversed(range(capacity)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: dict[int, int] = {}
        self._by_key: dict[str, int] = {}
        self._keys: dict[int, str] = {}

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        """Blocks that nobody holds, kept for their content."""
        return len(self._idle)

    def find(self, keys: Iterable[str]) -> list[int]:
        """The blocks of the longest run of `keys` that is present, without taking them."""
        found = []
        for key in keys:
            if key not in self._by_key:
                break
            found.append(self._by_key[key])
        return found

    def take(self, shared: list[int], fresh: int) -> list[int] | None:
        """Hold the `shared` blocks and `fresh` more; or, if there are too few, none at all."""
        if fresh + sum(block in self._idle for block in shared) > self.capacity - self.in_use:
            return None
        for block in shared:
            self._idle.pop(block, None)
        taken = shared + [self._blank.pop() if self._blank else self._evict() for _ in range(fresh)]
        for block in taken:
            self._holders[block] = self._holders.get(block, 0) + 1
        return taken

    def publish(self, block: int, key: str) -> None:
        """Let others find a block that has just been filled."""
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix outlives what follows it, which is useless without it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block

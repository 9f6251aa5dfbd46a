"""Counts the references to the KV cache's blocks, and finds cached ones by their hashes.

It runs on the scheduler thread.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

import numpy as np


class BlockPool:
    """Hands out groups of blocks, and keeps released ones for the prefix cache.

    A group is the blocks that are allocated, cached and evicted together: one block of full
    attention, or the several that hold a window's 16 tokens or a recurrent state. Its id is that
    of its first block. Each block is in one of three conditions:

    - Free: it holds nothing.
    - In use: its group has a ref count above zero.
    - Evictable: its group is cached under a hash, and has a ref count of zero. Such groups are
      evicted only when the free blocks run out, the least recently used first.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_used_blocks = 0
        # This is told each hash that is evicted to make room.
        self.on_evicted: Callable[[str], None] = lambda block_hash: None
        # This is a stack, as reusing the latest block touches the fewest new pages of memory.
        descending_ids = np.arange(num_blocks, dtype=np.intc)[::-1]
        self._free_blocks = array("i", descending_ids.tobytes())
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._ref_counts: dict[int, int] = {}
        self._large_groups: dict[int, array[int]] = {}  # those of more than one block
        self._group_by_hash: dict[str, int] = {}
        self._hash_by_group: dict[int, str] = {}

    @property
    def num_evictable_blocks(self) -> int:
        return self.num_blocks - self.num_used_blocks - len(self._free_blocks)

    def is_cached(self, block_hash: str) -> bool:
        return block_hash in self._group_by_hash

    def find_cached(self, block_hashes: Iterable[str]) -> list[int]:
        """Return the groups with these hashes, up to the first missing. No reference is added."""
        groups = []
        for block_hash in block_hashes:
            if block_hash not in self._group_by_hash:
                break
            groups.append(self._group_by_hash[block_hash])
        return groups

    def blocks_of(self, groups: Iterable[int]) -> "array[int]":
        """Return all the blocks of these groups, in order."""
        blocks = array("i")
        for group in groups:
            blocks.extend(self._members(group))
        return blocks

    def can_allocate(self, num_blocks: int, also_acquiring: Iterable[int] = ()) -> bool:
        """Return whether so many new blocks fit, once the given cached groups are in use too."""
        for group in also_acquiring:
            if group in self._evictable:
                num_blocks += len(self._members(group))
        return self.num_used_blocks + num_blocks <= self.num_blocks

    def acquire(self, groups: Iterable[int]) -> None:
        """Add a reference to each of these cached groups."""
        for group in groups:
            if group in self._evictable:
                del self._evictable[group]
                self.num_used_blocks += len(self._members(group))
            self._ref_counts[group] = self._ref_counts.get(group, 0) + 1

    def allocate(self, num_groups: int, group_size: int = 1) -> "array[int]":
        """Return the blocks of so many new groups, each with a ref count of one."""
        num_blocks = num_groups * group_size
        assert self.can_allocate(num_blocks)
        while len(self._free_blocks) < num_blocks:
            least_recently_used = next(iter(self._evictable))
            self.on_evicted(self._hash_by_group[least_recently_used])
            self._free(least_recently_used)
        first = len(self._free_blocks) - num_blocks
        blocks = self._free_blocks[first:]
        del self._free_blocks[first:]
        blocks.reverse()
        self.num_used_blocks += num_blocks
        self._ref_counts.update(dict.fromkeys(blocks[::group_size], 1))
        if group_size > 1:
            for start in range(0, num_blocks, group_size):
                self._large_groups[blocks[start]] = blocks[start : start + group_size]
        return blocks

    def cache(self, group: int, block_hash: str) -> None:
        """Let other sequences find a group, which must not be written again.

        Two sequences can compute the same block. The earlier copy keeps the hash while it is in
        use, and is otherwise replaced.
        """
        assert group in self._ref_counts
        self.evict(block_hash)
        if block_hash not in self._group_by_hash:
            self._group_by_hash[block_hash] = group
            self._hash_by_group[group] = block_hash

    def touch(self, block_hash: str) -> None:
        """Make the group with this hash the most recently used, if it is evictable."""
        group = self._group_by_hash.get(block_hash)
        if group is not None and group in self._evictable:
            self._evictable.move_to_end(group)

    def evict(self, block_hash: str) -> None:
        """Evict the group with this hash, if there is one and its ref count is zero."""
        group = self._group_by_hash.get(block_hash)
        if group is not None and group in self._evictable:
            self._free(group)

    def release(self, groups: Sequence[int], evict_first: bool = False) -> None:
        """Drop a reference to each group. One that has none left becomes evictable, or free."""
        # The last goes first, so that a prefix outlives the blocks that are useless without it.
        for group in reversed(groups):
            self._ref_counts[group] -= 1
            if self._ref_counts[group]:
                continue
            del self._ref_counts[group]
            self.num_used_blocks -= len(self._members(group))
            self._evictable[group] = None
            if group not in self._hash_by_group:
                self._free(group)
            elif evict_first:
                self._evictable.move_to_end(group, last=False)

    def check_invariants(self, references: Iterable[int]) -> None:
        """Assert that no block is lost or shared by mistake, given every reference to a group.

        This takes time in proportion to the pool's size, so only tests call it.
        """
        ref_counts: dict[int, int] = {}
        for group in references:
            ref_counts[group] = ref_counts.get(group, 0) + 1
        assert ref_counts == self._ref_counts
        used = self.blocks_of(self._ref_counts)
        evictable = self.blocks_of(self._evictable)
        assert len(used) == self.num_used_blocks
        assert sorted(used + evictable + self._free_blocks) == list(range(self.num_blocks))
        assert self._evictable.keys() <= self._hash_by_group.keys()
        assert self._group_by_hash == {name: group for group, name in self._hash_by_group.items()}

    def _members(self, group: int) -> Sequence[int]:
        return self._large_groups.get(group) or (group,)

    def _free(self, group: int) -> None:
        """Move an evictable group's blocks to the free ones."""
        del self._evictable[group]
        if group in self._hash_by_group:
            block_hash = self._hash_by_group.pop(group)
            del self._group_by_hash[block_hash]
        self._free_blocks.extend(self._members(group))
        self._large_groups.pop(group, None)

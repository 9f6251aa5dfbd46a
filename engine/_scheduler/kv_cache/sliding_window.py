"""The KV cache of layers with a sliding window. It runs on the scheduler thread."""

from engine._ops.paging import BLOCK_SIZE, blocks_for
from engine._scheduler.kv_cache.block_pool import BlockPool
from engine._scheduler.kv_cache.manager import CacheManager
from engine._scheduler.sequence import Sequence


class SlidingWindowManager(CacheManager):
    """Keeps only the blocks of the window and of the next step, however long the sequence is.

    Each block of tokens takes a group of `group_size` blocks. A sequence can resume wherever the
    whole window before that place is still cached.

    For example, take a window of 24 tokens. The token at position 64 reads positions 41 to 64, so
    to resume after four blocks of tokens, blocks 2 and 3 must be cached. If block 3 has been
    evicted, the next place to try is after three blocks, which needs blocks 1 and 2.
    """

    def __init__(self, pool: BlockPool, window: int, group_size: int, max_step_tokens: int) -> None:
        super().__init__(pool)
        self._window = window
        self._group_size = group_size
        self._max_step_tokens = max_step_tokens

    def longest_hit(self, block_hashes: list[str], max_blocks: int) -> int:
        num_blocks = max_blocks
        index = num_blocks - 1
        while index >= self._first_block_read_at(num_blocks * BLOCK_SIZE):
            if not self._pool.is_cached(_window_hash(block_hashes[index])):
                num_blocks = index
            index -= 1
        return num_blocks

    def attach_prefix(self, sequence: Sequence, num_blocks: int) -> list[int]:
        first = self._first_block_read_at(num_blocks * BLOCK_SIZE)
        groups = self._pool.find_cached(map(_window_hash, sequence.block_hashes[first:num_blocks]))
        sequence.blocks.window_table = self._pool.blocks_of(groups)
        sequence.blocks.window_start = first * BLOCK_SIZE
        return groups

    def touch(self, block_hashes: list[str], num_blocks: int) -> None:
        first = self._first_block_read_at(num_blocks * BLOCK_SIZE)
        for block_hash in block_hashes[first:num_blocks]:
            self._pool.touch(_window_hash(block_hash))

    def release_unneeded(self, sequence: Sequence) -> None:
        """Release the groups that have left the window.

        The window before a fork point is likely to be resumed from. All others are evicted first.
        """
        blocks = sequence.blocks
        new_start = self._first_block_read_at(sequence.num_computed_tokens) * BLOCK_SIZE
        for start in range(blocks.window_start, new_start, BLOCK_SIZE):
            end_of_readers = start + BLOCK_SIZE + self._window
            precedes_fork = any(start < fork < end_of_readers for fork in sequence.fork_points)
            self._pool.release(blocks.window_table[:1], evict_first=not precedes_fork)
            del blocks.window_table[: self._group_size]
            blocks.window_start = start + BLOCK_SIZE

    def num_blocks_needed(self, sequence: Sequence, num_draft_tokens: int) -> int:
        return self._num_groups_needed(sequence, num_draft_tokens) * self._group_size

    def allocate(self, sequence: Sequence, num_draft_tokens: int) -> None:
        num_groups = self._num_groups_needed(sequence, num_draft_tokens)
        sequence.blocks.window_table += self._pool.allocate(num_groups, self._group_size)

    def step_limit(self, sequence: Sequence) -> int:
        num_groups = len(sequence.blocks.window_table) // self._group_size
        return sequence.blocks.window_start + num_groups * BLOCK_SIZE

    def cache_blocks(self, sequence: Sequence, filled_blocks: range) -> None:
        blocks = sequence.blocks
        for index in filled_blocks:
            column = (index - blocks.window_start // BLOCK_SIZE) * self._group_size
            window_hash = _window_hash(sequence.block_hashes[index])
            self._pool.cache(blocks.window_table[column], window_hash)

    def groups(self, sequence: Sequence) -> list[int]:
        return sequence.blocks.window_table[:: self._group_size].tolist()

    def _num_groups_needed(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """Return how many groups are lacking for the longest step that the sequence could get."""
        end = min(sequence.num_tokens, sequence.num_computed_tokens + self._max_step_tokens)
        cut_span = sequence.bidirectional_span_across(end)
        if cut_span is not None:
            end = cut_span.end
        num_allocated = self.step_limit(sequence) // BLOCK_SIZE
        return max(0, blocks_for(end + num_draft_tokens) - num_allocated)

    def _first_block_read_at(self, position: int) -> int:
        """Return the first block of tokens that the token at this position attends to."""
        return max(0, position - self._window + 1) // BLOCK_SIZE


def _window_hash(block_hash: str) -> str:
    """Return the hash under which the window's group for that block of tokens is cached."""
    return "window" + block_hash

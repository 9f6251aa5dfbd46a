"""The KV cache of layers that attend to every earlier token. It runs on the scheduler thread."""

from array import array

from engine._ops.paging import BLOCK_SIZE, blocks_for
from engine._scheduler.kv_cache.manager import CacheManager
from engine._scheduler.sequence import Sequence


class FullAttentionManager(CacheManager):
    """Keeps one block for every 16 tokens, so a sequence can resume after any cached block.

    A prompt gets all of its blocks for these layers when it is admitted.
    """

    def max_hit_blocks(self, sequence: Sequence) -> int:
        """Return the most blocks of tokens that this sequence may take from the prefix cache."""
        return sequence.max_cached_tokens // BLOCK_SIZE

    def longest_hit(self, block_hashes: list[str], max_blocks: int) -> int:
        return len(self._pool.find_cached(block_hashes[:max_blocks]))

    def attach_prefix(self, sequence: Sequence, num_blocks: int) -> list[int]:
        blocks = self._pool.find_cached(sequence.block_hashes[:num_blocks])
        sequence.blocks.block_table = array("i", blocks)
        return blocks

    def num_blocks_needed(self, sequence: Sequence, num_draft_tokens: int) -> int:
        num_blocks = blocks_for(sequence.num_tokens + num_draft_tokens)
        return max(0, num_blocks - len(sequence.blocks.block_table))

    def allocate(self, sequence: Sequence, num_draft_tokens: int) -> None:
        num_blocks = self.num_blocks_needed(sequence, num_draft_tokens)
        sequence.blocks.block_table += self._pool.allocate(num_blocks)

    def step_limit(self, sequence: Sequence) -> int:
        return len(sequence.blocks.block_table) * BLOCK_SIZE

    def cache_blocks(self, sequence: Sequence, filled_blocks: range) -> None:
        for index in filled_blocks:
            self._pool.cache(sequence.blocks.block_table[index], sequence.block_hashes[index])

    def groups(self, sequence: Sequence) -> list[int]:
        return sequence.blocks.block_table.tolist()

"""The KV cache of layers with reference sliding window attention. It runs on the scheduler thread.

In such a layer, a token attends to the whole prompt and to the last `window` tokens.
"""

from engine._ops.paging import BLOCK_SIZE, blocks_for
from engine._scheduler.kv_cache.block_pool import BlockPool
from engine._scheduler.kv_cache.full_attention import FullAttentionManager
from engine._scheduler.sequence import Sequence


class ReferenceWindowManager(FullAttentionManager):
    """Keeps the blocks of the prompt, of the window and of the next step, however long a reply is.

    It takes the place of full attention's manager. The window's blocks follow the prompt's in
    `block_table`, and `window_start` counts the tokens that have been dropped between them.

    For example, take a prompt of 20 tokens and a window of 24. The token at position 100 reads
    positions 0 to 19 and 77 to 100. So the table has blocks 0, 1, 4, 5 and 6, and `window_start`
    is 32.

    The tokens up to position 43 see every earlier token, as they would in a prompt. Later ones
    do not, so the same tokens have other KV in a reply than in a prompt. Their blocks are
    therefore never cached, and never taken from the cache after a preemption.
    """

    def __init__(self, pool: BlockPool, window: int, max_step_tokens: int) -> None:
        super().__init__(pool)
        self._window = window
        self._max_step_tokens = max_step_tokens

    def max_hit_blocks(self, sequence: Sequence) -> int:
        return min(super().max_hit_blocks(sequence), self._num_shareable_blocks(sequence))

    def release_unneeded(self, sequence: Sequence) -> None:
        """Release the reply's blocks that have left the window."""
        blocks = sequence.blocks
        num_prompt_blocks = blocks_for(sequence.num_prompt_tokens)
        first_block_read = (sequence.num_computed_tokens - self._window + 1) // BLOCK_SIZE
        num_unneeded = first_block_read - num_prompt_blocks - blocks.window_start // BLOCK_SIZE
        if num_unneeded <= 0:
            return
        unneeded = slice(num_prompt_blocks, num_prompt_blocks + num_unneeded)
        self._pool.release(blocks.block_table[unneeded])
        del blocks.block_table[unneeded]
        blocks.window_start += num_unneeded * BLOCK_SIZE

    def num_blocks_needed(self, sequence: Sequence, num_draft_tokens: int) -> int:
        # A preempted reply is recomputed a step at a time, as all of it might not fit at once.
        longest_step_end = sequence.num_computed_tokens + self._max_step_tokens
        end = min(sequence.num_tokens, max(sequence.num_prompt_tokens, longest_step_end))
        num_allocated = self.step_limit(sequence) // BLOCK_SIZE
        return max(0, blocks_for(end + num_draft_tokens) - num_allocated)

    def step_limit(self, sequence: Sequence) -> int:
        return sequence.blocks.window_start + super().step_limit(sequence)

    def cache_blocks(self, sequence: Sequence, filled_blocks: range) -> None:
        # No block is dropped before these are filled, so each is still at its own index.
        end = min(filled_blocks.stop, self._num_shareable_blocks(sequence))
        super().cache_blocks(sequence, range(filled_blocks.start, end))

    def _num_shareable_blocks(self, sequence: Sequence) -> int:
        """Return the number of leading blocks whose KV does not depend on where the prompt ends."""
        return (sequence.num_prompt_tokens + self._window) // BLOCK_SIZE

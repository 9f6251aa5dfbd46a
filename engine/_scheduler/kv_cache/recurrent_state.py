"""The cache of recurrent layers, such as Qwen3.5's. It runs on the scheduler thread."""

import sys

from engine._ops.paging import BLOCK_SIZE
from engine._scheduler.kv_cache.block_pool import BlockPool
from engine._scheduler.kv_cache.manager import CacheManager
from engine._scheduler.sequence import Sequence


class RecurrentStateManager(CacheManager):
    """Keeps one state for each sequence, which is a group of `group_size` blocks.

    A step overwrites the state, so a sequence can resume only where a state was saved. A state is
    large, so one is saved only at the prompt's fork points and at the reply's latest block edge.

    Saving copies nothing. The current group is cached as it is and becomes the sequence's
    `saved_state`. The next step reads that, and writes a new group. Resuming works alike.

    For example, take a prompt of 100 tokens with a fork point at 64:

    | Step    | Reads | Writes | Before the step                                  |
    |---------|-------|--------|--------------------------------------------------|
    | 0..64   |       | A      | `step_limit` makes the step end at the fork.     |
    | 64..100 | A     | B      | A is cached under the hash of the fourth block.  |
    | 100     | B     | B      | A has been released, and is evictable.           |

    A second prompt that shares 80 tokens finds five blocks of full attention, but a state only
    after four. So it resumes at 64, reading A and writing a group of its own.
    """

    def __init__(self, pool: BlockPool, group_size: int) -> None:
        super().__init__(pool)
        self._group_size = group_size

    def longest_hit(self, block_hashes: list[str], max_blocks: int) -> int:
        for num_blocks in range(max_blocks, 0, -1):
            if self._pool.is_cached(_state_hash(block_hashes, num_blocks)):
                return num_blocks
        return 0

    def attach_prefix(self, sequence: Sequence, num_blocks: int) -> list[int]:
        if num_blocks == 0:
            return []
        groups = self._pool.find_cached([_state_hash(sequence.block_hashes, num_blocks)])
        sequence.blocks.saved_state = self._pool.blocks_of(groups)
        return groups

    def touch(self, block_hashes: list[str], num_blocks: int) -> None:
        self._pool.touch(_state_hash(block_hashes, num_blocks))

    def num_blocks_needed(self, sequence: Sequence, num_draft_tokens: int) -> int:
        return 0 if sequence.blocks.state else self._group_size

    def allocate(self, sequence: Sequence, num_draft_tokens: int) -> None:
        if sequence.blocks.state:
            self._save_if_useful(sequence)
        else:
            sequence.blocks.state = self._pool.allocate(1, self._group_size)

    def step_limit(self, sequence: Sequence) -> int:
        """Return the next fork point, as a state can be saved only between steps.

        A bidirectional span may take a step past it. That state is then not saved.
        """
        if not sequence.uses_prefix_cache:
            return sys.maxsize
        later = (fork for fork in sequence.fork_points if fork > sequence.num_computed_tokens)
        return min(later, default=sys.maxsize)

    def release_saved_state(self, sequence: Sequence) -> None:
        """Release the state that a step has read, now that the step has written its own."""
        saved_state = sequence.blocks.saved_state
        if saved_state is not None:
            self._pool.release(saved_state[:1])
            sequence.blocks.saved_state = None

    def groups(self, sequence: Sequence) -> list[int]:
        blocks = sequence.blocks
        return [state[0] for state in (blocks.state, blocks.saved_state) if state]

    def copy_on_write(self, sequence: Sequence) -> bool:
        """Make the next step write a new group, so that the present state survives it.

        Return False if the pool has no blocks for that.
        """
        blocks = sequence.blocks
        if blocks.saved_state is None:
            if not self._pool.can_allocate(self._group_size):
                return False
            blocks.saved_state = blocks.state
            blocks.state = self._pool.allocate(1, self._group_size)
        return True

    def _save_if_useful(self, sequence: Sequence) -> None:
        """Cache the state if it is at a fork point, or at a block edge of the reply.

        This happens before the next step, never when a sequence is freed. By then the GPU may have
        run a step that `num_computed_tokens` does not count.
        """
        blocks = sequence.blocks
        num_blocks, remainder = divmod(sequence.num_computed_tokens, BLOCK_SIZE)
        if remainder or num_blocks == 0 or not sequence.uses_prefix_cache:
            return
        is_at_fork = sequence.num_computed_tokens in sequence.fork_points
        if not (is_at_fork or sequence.is_decoding):
            return
        state_hash = _state_hash(sequence.block_hashes, num_blocks)
        if blocks.saved_state is not None or self._pool.is_cached(state_hash):
            return
        if not is_at_fork:
            # Nobody knows where the reply will end, so each of its states replaces the last.
            self._pool.evict(blocks.reply_state_hash)
            blocks.reply_state_hash = state_hash
        group = blocks.state[0]
        if self.copy_on_write(sequence):
            self._pool.cache(group, state_hash)


def _state_hash(block_hashes: list[str], num_blocks: int) -> str:
    """Return the hash under which the state after that many blocks of tokens is cached."""
    return "state" + block_hashes[num_blocks - 1]

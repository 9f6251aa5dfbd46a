"""Presents the managers of a model's kinds of layer as one cache. It runs on the scheduler thread.

A prefix is reused in three moves. `longest_cached_prefix` finds where all layers can resume.
`admit` takes references to those blocks, and allocates the rest. After each step, `advance` caches
the blocks that the step has filled, so that other sequences find them while this one still runs.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping

from engine._ops.paging import BLOCK_SIZE, KVCacheLayout
from engine._scheduler.kv_cache.block_pool import BlockPool
from engine._scheduler.kv_cache.events import BlockEvents
from engine._scheduler.kv_cache.full_attention import FullAttentionManager
from engine._scheduler.kv_cache.manager import CacheManager
from engine._scheduler.kv_cache.recurrent_state import RecurrentStateManager
from engine._scheduler.kv_cache.reference_window import ReferenceWindowManager
from engine._scheduler.kv_cache.sliding_window import SlidingWindowManager
from engine._scheduler.sequence import Sequence, SequenceBlocks


class KVCacheCoordinator:
    """Allocates for all managers or for none, and resumes only where all of them can."""

    def __init__(self, num_blocks: int, layout: KVCacheLayout, max_step_tokens: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.events = BlockEvents(self.pool)
        self._full_attention = FullAttentionManager(self.pool)
        if layout.reference_window:
            self._full_attention = ReferenceWindowManager(
                self.pool, layout.reference_window, max_step_tokens
            )
        # These keep less than every token, so they can resume only at some block edges.
        self._partial_managers: list[CacheManager] = []
        self._recurrent: RecurrentStateManager | None = None
        if layout.window:
            self._partial_managers.append(
                SlidingWindowManager(
                    self.pool, layout.window, layout.window_blocks, max_step_tokens
                )
            )
        if layout.state_blocks:
            # It comes last, as it saves states in whatever blocks the others leave.
            self._recurrent = RecurrentStateManager(self.pool, layout.state_blocks)
            self._partial_managers.append(self._recurrent)
        self._managers = [self._full_attention, *self._partial_managers]

    @property
    def can_roll_back(self) -> bool:
        """Whether a step's last tokens can be disowned. A recurrent state has absorbed them."""
        return self._recurrent is None

    def longest_cached_prefix(self, sequence: Sequence) -> int:
        """Return the length of the longest prefix after which every layer can resume."""
        num_matched = self._num_matched_blocks(sequence)
        return self._num_resumable_blocks(sequence, num_matched) * BLOCK_SIZE

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence its cached prefix and the blocks for its first step.

        Return False if the pool has too few, in which case it gets nothing.
        """
        assert sequence.num_computed_tokens == 0
        num_matched = self._num_matched_blocks(sequence)
        num_resumable = self._num_resumable_blocks(sequence, num_matched)
        sequence.num_computed_tokens = num_resumable * BLOCK_SIZE
        cached_groups = []
        for manager in self._managers:
            cached_groups += manager.attach_prefix(sequence, num_resumable)
        if not self.pool.can_allocate(self._num_blocks_needed(sequence, 0), cached_groups):
            _forget_blocks(sequence)
            return False
        self.pool.acquire(cached_groups)
        # This prompt parts from an earlier one here, so a third may well do the same.
        sequence.fork_points |= {num_matched * BLOCK_SIZE}
        self._touch_first_forks(sequence)
        self._allocate(sequence, 0)
        self.events.report_cached(sequence)  # Its prefix may be older than a subscription.
        return True

    def _touch_first_forks(self, sequence: Sequence) -> None:
        """Keep the start of a long chat resumable, although its turns resume near its end.

        It will resume there once it has lost its oldest turns or media.
        """
        forks = [fork for fork in sequence.fork_points if 0 < fork < sequence.num_computed_tokens]
        for fork in sorted(forks)[:2]:
            for manager in self._partial_managers:
                manager.touch(sequence.block_hashes, fork // BLOCK_SIZE)

    def allocate_slots(self, sequence: Sequence, num_draft_tokens: int = 0) -> bool:
        """Allocate the blocks for a running sequence's next step, and move its `step_limit`.

        Return False if the pool has too few.
        """
        for manager in self._managers:
            manager.release_unneeded(sequence)
        if not self.pool.can_allocate(self._num_blocks_needed(sequence, num_draft_tokens)):
            return False
        self._allocate(sequence, num_draft_tokens)
        return True

    def allocate_draft_slots(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """Allocate slots for a draft without preempting anyone, and return how many tokens fit.

        With recurrent layers, the step writes a second state, which counts only if the whole draft
        is accepted. Such a draft also ends at the block's edge, where that state may be saved.
        """
        num_spare_slots = sequence.blocks.step_limit - sequence.num_tokens
        if self._recurrent is not None:
            if num_spare_slots <= 0 or not self._recurrent.copy_on_write(sequence):
                return 0
        elif num_spare_slots < num_draft_tokens:
            self.allocate_slots(sequence, num_draft_tokens)
        return min(num_draft_tokens, sequence.blocks.step_limit - sequence.num_tokens)

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Record that a step has computed so many more tokens, and cache the filled blocks."""
        first_block = sequence.num_computed_tokens // BLOCK_SIZE
        sequence.num_computed_tokens += num_tokens
        assert sequence.num_computed_tokens <= len(sequence.token_ids)
        end_block = sequence.num_computed_tokens // BLOCK_SIZE
        if end_block > first_block and sequence.uses_prefix_cache:
            sequence.hash_full_blocks()
            for manager in self._managers:
                manager.cache_blocks(sequence, range(first_block, end_block))
            self.events.report_cached(sequence)
        if self._recurrent is not None:
            self._recurrent.release_saved_state(sequence)

    def free(self, sequence: Sequence) -> None:
        """Release all of a sequence's blocks. Those that are cached become evictable."""
        # Full attention goes last and so is evicted last, as the others are useless without it.
        for manager in reversed(self._managers):
            manager.release_unneeded(sequence)
            self.pool.release(manager.groups(sequence))
        self.events.forget(sequence)
        _forget_blocks(sequence)

    def upcoming_hashes(self, sequence: Sequence) -> list[str]:
        """Return the hashes of the uncomputed blocks by which `find_producer` knows it."""
        first = sequence.num_computed_tokens // BLOCK_SIZE
        if self._partial_managers:
            return sequence.block_hashes[first:]
        return sequence.block_hashes[first : first + 1]

    def find_producer(
        self, sequence: Sequence, producers: Mapping[str, Sequence]
    ) -> Sequence | None:
        """Return a running sequence that is about to compute more of this waiting one's prefix.

        `producers` has the running sequences, by their `upcoming_hashes`. For example, say that
        this sequence's blocks 0 to 3 are cached for full attention. It is then worth waiting for:

        - A producer of block 4, as that lengthens the hit.
        - A producer of block 3, but only if no window or state is cached to resume after block 3.
          That producer had to start further back too, and will leave them as it passes.
        """
        num_matched = self._num_matched_blocks(sequence)
        first = max(num_matched - 1, self._num_resumable_blocks(sequence, num_matched))
        end = min(num_matched + 1, self._full_attention.max_hit_blocks(sequence))
        for block_hash in sequence.block_hashes[first:end]:
            if block_hash in producers:
                return producers[block_hash]
        return None

    def add_fork_point(self, producer: Sequence, waiting: Sequence) -> None:
        """Make a running sequence keep its window and state where a waiting one parts from it."""
        if not self._partial_managers:
            return
        ours = producer.block_hashes
        theirs = waiting.block_hashes
        max_blocks = min(waiting.max_cached_tokens // BLOCK_SIZE, len(ours), len(theirs))
        # A hash covers all earlier blocks too, so once the hashes differ, they go on differing.
        num_shared = bisect_left(range(max_blocks), True, key=lambda n: ours[n] != theirs[n])
        producer.fork_points |= {num_shared * BLOCK_SIZE}
        self._update_step_limit(producer)

    def check_invariants(self, running: Iterable[Sequence]) -> None:
        """Assert that the pool's ref counts are those of the running sequences' tables."""
        references = []
        for sequence in running:
            for manager in self._managers:
                references += manager.groups(sequence)
        self.pool.check_invariants(references)

    def _num_matched_blocks(self, sequence: Sequence) -> int:
        max_blocks = self._full_attention.max_hit_blocks(sequence)
        return self._full_attention.longest_hit(sequence.block_hashes, max_blocks)

    def _num_resumable_blocks(self, sequence: Sequence, num_blocks: int) -> int:
        """Shorten a hit of full attention until every other manager can resume after it too."""
        while True:
            agreed = num_blocks
            for manager in self._partial_managers:
                num_blocks = manager.longest_hit(sequence.block_hashes, num_blocks)
            if num_blocks == agreed:
                return num_blocks

    def _num_blocks_needed(self, sequence: Sequence, num_draft_tokens: int) -> int:
        num_blocks = 0
        for manager in self._managers:
            num_blocks += manager.num_blocks_needed(sequence, num_draft_tokens)
        return num_blocks

    def _allocate(self, sequence: Sequence, num_draft_tokens: int) -> None:
        for manager in self._managers:
            manager.allocate(sequence, num_draft_tokens)
        self._update_step_limit(sequence)

    def _update_step_limit(self, sequence: Sequence) -> None:
        sequence.blocks.step_limit = min(manager.step_limit(sequence) for manager in self._managers)


def _forget_blocks(sequence: Sequence) -> None:
    sequence.blocks = SequenceBlocks()
    sequence.num_computed_tokens = 0

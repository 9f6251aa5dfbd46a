"""Tells subscribers which prefixes the KV cache holds. It runs on the scheduler thread.

A router matches the tokens that it sends, and those may have one placeholder where the sequence has
an image's many tokens. So events describe blocks of the router's tokens, here called routed blocks.
Each depends on a cached block of full attention that ends no earlier than it does. For example,
with blocks of 4 tokens, and an image of 9 tokens for the placeholder `P`:

    routed blocks    a b c d │ e P f g │ h i j k
    cached blocks    a b c d │ e P P P │ P P P P │ P P f g │ h i j k
    depended on         ^                             ^         ^

Prompts that differ only in their images have the same routed blocks. Such a block is stored once,
and removed when the last cached block that it depends on is evicted.
"""

from collections import Counter
from collections.abc import Callable

from engine._api.kv_events import BlockRemoved, BlockStored, KVEvent
from engine._ops.paging import BLOCK_SIZE
from engine._scheduler.kv_cache.block_pool import BlockPool
from engine._scheduler.sequence import Sequence


class Subscriber:
    """Remembers what one subscriber has been told, and sends it each change."""

    def __init__(self, tenant: str | None, send: Callable[[KVEvent], None]) -> None:
        self.tenant = tenant
        self._send = send
        self._dependents: dict[str, list[int]] = {}  # routed hashes, by a cached block's hash
        self._ref_counts: Counter[int] = Counter()  # cached blocks, by routed hash
        # For each running sequence, this has the number of blocks reported and the last one's hash.
        self._progress: dict[Sequence, tuple[int, int | None]] = {}

    def report_cached(self, sequence: Sequence, pool: BlockPool) -> None:
        """Report the routed blocks that the sequence has in the cache, and that are news."""
        routed = sequence.routed_prompt
        assert routed is not None
        index, parent_hash = self._progress.get(sequence, (0, None))
        num_computed_blocks = sequence.num_computed_tokens // BLOCK_SIZE
        while True:
            start = index * BLOCK_SIZE
            cached_index = routed.position_in_sequence(start + BLOCK_SIZE - 1) // BLOCK_SIZE
            if cached_index >= num_computed_blocks:
                break
            cached_hash = sequence.block_hashes[cached_index]
            if not pool.is_cached(cached_hash):  # It is a second copy, and the first is gone.
                break
            token_ids = routed.tokens_between(start, start + BLOCK_SIZE, sequence.token_ids)
            # A collision could only misroute a request, so the cheapest hash will do.
            routed_hash = hash((parent_hash or 0, token_ids))
            if self._add_dependent(cached_hash, routed_hash):
                self._send(BlockStored(routed_hash, parent_hash, token_ids))
            parent_hash = routed_hash
            index += 1
        self._progress[sequence] = (index, parent_hash)

    def report_evicted(self, cached_hash: str) -> None:
        """Report the routed blocks that depended on this cached block alone."""
        for routed_hash in self._dependents.pop(cached_hash, ()):
            self._ref_counts[routed_hash] -= 1
            if self._ref_counts[routed_hash] == 0:
                del self._ref_counts[routed_hash]
                self._send(BlockRemoved(routed_hash))

    def forget(self, sequence: Sequence) -> None:
        """Drop the reference to a sequence that no longer runs."""
        self._progress.pop(sequence, None)

    def _add_dependent(self, cached_hash: str, routed_hash: int) -> bool:
        """Make a routed block depend on a cached one, and return whether it is a new block."""
        dependents = self._dependents.setdefault(cached_hash, [])
        if routed_hash in dependents:
            return False
        dependents.append(routed_hash)
        self._ref_counts[routed_hash] += 1
        return self._ref_counts[routed_hash] == 1


class BlockEvents:
    """Passes the block pool's changes to the subscribers. Without any, it keeps nothing."""

    def __init__(self, pool: BlockPool) -> None:
        # Only the event loop writes this, in one assignment, so no lock is needed.
        self.subscribers: tuple[Subscriber, ...] = ()
        self._pool = pool
        pool.on_evicted = self._report_evicted

    def report_cached(self, sequence: Sequence) -> None:
        """Report a sequence's cached blocks, to the subscribers of its tenant only."""
        for subscriber in self.subscribers:
            routed = sequence.routed_prompt
            if routed is not None and routed.tenant == subscriber.tenant:
                subscriber.report_cached(sequence, self._pool)

    def forget(self, sequence: Sequence) -> None:
        """Drop the references to a sequence that no longer runs."""
        for subscriber in self.subscribers:
            subscriber.forget(sequence)

    def _report_evicted(self, block_hash: str) -> None:
        for subscriber in self.subscribers:
            subscriber.report_evicted(block_hash)

"""Decides which tiles are encoded next, and whose tokens go into the next step.

As in vLLM, there are no separate prefill and decode phases: in each step, a sequence's computed
tokens catch up with the tokens that it has. This is plain bookkeeping on the scheduler thread.
"""

import time
from bisect import insort
from collections.abc import Container
from itertools import chain
from operator import attrgetter

from cachetools import LRUCache

from engine._models.step import Embeddings, Tile
from engine._ops.paging import KVCacheLayout
from engine._scheduler.chunked_prefill import chunk_prefills
from engine._scheduler.fair_share import FairShare
from engine._scheduler.kv_cache.coordinator import KVCacheCoordinator
from engine._scheduler.sequence import Sequence

# Every queue is sorted by this. The first sequence is served first, and the last preempted first.
_queue_order = attrgetter("priority", "over_share", "arrival")


class Scheduler:
    """Moves each sequence through the queues `encoding`, `waiting` and `running`.

    A sequence is in exactly one queue, and holds blocks only while it is running. So one that waits
    for the encoder cannot hold up text. Sequences keep their own embeddings, so the encoder cache
    pins nothing and may have any size.

    A sequence that wants only embeddings never runs. It goes to a fourth queue, `encoded`, from
    which `OutcomeQueue.take_all` takes it.
    """

    def __init__(
        self,
        num_blocks: int,
        layout: KVCacheLayout,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        encoder_cache_bytes: int,
    ) -> None:
        self.kv_cache = KVCacheCoordinator(num_blocks, layout, max_num_batched_tokens)
        self.encoder_cache = LRUCache[str, Embeddings](encoder_cache_bytes, attrgetter("nbytes"))
        self.encoding: list[Sequence] = []  # These lack the embeddings of some of their media.
        self.waiting: list[Sequence] = []  # These lack blocks, or a place among the running.
        self.running: list[Sequence] = []
        self.encoded: list[Sequence] = []  # These asked only for embeddings, and have them.
        self.num_preemptions = 0
        self.prompt_tokens_total = 0
        self.cached_tokens_total = 0
        self.num_encoder_cache_hits = 0
        self._max_num_seqs = max_num_seqs
        self._max_num_batched_tokens = max_num_batched_tokens
        self._fair_share = FairShare(max_num_seqs)
        self._num_steps = 0
        self._scheduled_tiles: set[str] = set()  # These are the hashes of the encoder's batch.

    @property
    def idle(self) -> bool:
        return not (self.encoding or self.waiting or self.running or self.encoded)

    @property
    def num_decodes(self) -> int:
        return sum(sequence.is_decoding for sequence in self.running)

    def add(self, sequence: Sequence) -> None:
        """Queue a new sequence."""
        self._fair_share.add(sequence)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Release all that a finished or aborted sequence holds. It may have been removed before.

        A step in flight may still write to its blocks. That is safe, as the device runs steps in
        order: any step of the blocks' next owner comes later. The step's token for it is dropped.
        """
        if sequence.finished:
            return
        sequence.finished = True
        self._dequeue(sequence)
        queues = (self.running, self.waiting, self.encoding)
        promoted = self._fair_share.remove(sequence, chain(*queues))
        if promoted is not None:
            for queue in queues:
                queue.sort(key=_queue_order)
        assert self.running or self.kv_cache.pool.num_used_blocks == 0

    def preempt(self, sequence: Sequence) -> None:
        """Free a sequence's blocks. It later recomputes whatever the prefix cache has lost."""
        assert not sequence.finished
        self._dequeue(sequence)
        self._enqueue(sequence)
        sequence.num_preemptions += 1
        self.num_preemptions += 1

    def schedule(
        self, max_prefill_tokens: int, blocked: Container[Sequence] = ()
    ) -> dict[Sequence, int]:
        """Return how many tokens each sequence computes in the next step.

        Decodes come first, and prefills share the rest of the budget, up to `max_prefill_tokens`.
        One bidirectional span may take the step past its budget. The `blocked` sequences keep their
        places and their blocks, and get no tokens.
        """
        self._num_steps += 1
        self._allocate_for_running()
        self._admit_waiting()
        assert len(self.running) <= self._max_num_seqs

        decodes = []
        prefills = []
        for sequence in self.running:
            if sequence in blocked:
                continue
            if sequence.is_decoding:
                decodes.append(sequence)
            elif sequence.num_uncomputed_tokens > 1:
                prefills.append(sequence)
        max_decodes = self._max_num_batched_tokens
        if prefills:
            max_decodes -= self._tokens_reserved_for_prefill()
        if len(decodes) > max_decodes:
            decodes.sort(key=attrgetter("last_step"))  # They take turns.
            del decodes[max_decodes:]

        num_scheduled_tokens = dict.fromkeys(decodes, 1)
        token_budget = min(max_prefill_tokens, self._max_num_batched_tokens - len(decodes))
        if prefills and token_budget > 0:
            chunks = chunk_prefills(prefills, token_budget)
            num_scheduled_tokens |= chunks
            for sequence in chunks:
                if sequence.stages.current == "queue":
                    sequence.stages.enter("prefill")
        for sequence in num_scheduled_tokens:
            sequence.last_step = self._num_steps
        return num_scheduled_tokens

    def schedule_tiles(self, token_budget: int, min_tiles: int = 1) -> list[Tile]:
        """Return the tiles to encode next: `min_tiles`, and as many more as fit the budget."""
        tiles = self._choose_tiles(token_budget, min_tiles)
        self._scheduled_tiles = {tile.mm_hash for tile in tiles}
        for sequence in self.encoding:
            self._log_encoding_stage(sequence)
        return tiles

    def _choose_tiles(self, token_budget: int, min_tiles: int) -> list[Tile]:
        tiles: dict[str, Tile] = {}
        for sequence in list(self.encoding):
            missing = self._fill_from_encoder_cache(sequence)
            if not missing:
                self._requeue_encoding(sequence)
            for tile in missing:
                if tile.mm_hash in tiles:
                    continue
                if len(tiles) >= min_tiles and tile.tokens > token_budget:
                    return list(tiles.values())
                tiles[tile.mm_hash] = tile
                token_budget -= tile.tokens
            if len(tiles) >= min_tiles and token_budget <= 0:
                break
        return list(tiles.values())

    def sequences_awaiting(self, mm_hash: str) -> list[Sequence]:
        """Return the sequences that lack this tile's embeddings."""
        return [sequence for sequence in self.encoding if _awaits(sequence, mm_hash)]

    def is_awaited(self, mm_hash: str) -> bool:
        """Return whether any sequence lacks this tile's embeddings."""
        return any(_awaits(sequence, mm_hash) for sequence in self.encoding)

    def finish_tile(self, mm_hash: str, embeddings: Embeddings) -> None:
        """Give a tile's embeddings to the encoder cache, and to every sequence that awaits them."""
        if embeddings.nbytes <= self.encoder_cache.maxsize:
            self.encoder_cache[mm_hash] = embeddings
        for sequence in self.sequences_awaiting(mm_hash):
            for span in sequence.spans:
                if span.mm_hash == mm_hash:
                    span.set_embeddings(embeddings)
            self._requeue_encoding(sequence)

    def prefill_precedes_encoder(self) -> bool:
        """Return whether a running prefill comes before everything that waits for the encoder."""
        if not self.encoding:
            return False
        first_encoding = _queue_order(self.encoding[0])
        return any(
            sequence.num_uncomputed_tokens > 1 and _queue_order(sequence) < first_encoding
            for sequence in self.running
        )

    def encoder_is_too_far_ahead(self) -> bool:
        """Return whether waiting sequences hold more embeddings than the encoder cache may."""
        if not self.encoding:
            return False
        bytes_by_hash = {}
        for sequence in self.waiting:
            for span in sequence.spans:
                if span.embeddings is not None:
                    bytes_by_hash[span.mm_hash] = span.embeddings.nbytes
        return sum(bytes_by_hash.values()) > self.encoder_cache.maxsize

    def check_invariants(self) -> None:
        """Assert what must hold between steps. It walks the whole pool, so only tests call it."""
        queues = (self.encoding, self.waiting, self.running, self.encoded)
        queued = list(chain(*queues))
        assert len(set(queued)) == len(queued)
        assert not any(sequence.finished for sequence in queued)
        for queue in queues:
            assert queue == sorted(queue, key=_queue_order)
        for sequence in chain(self.encoding, self.waiting):
            assert sequence.num_computed_tokens == 0 and not sequence.blocks.block_table
        for sequence in self.running:
            assert sequence.num_computed_tokens <= sequence.num_tokens
        self.kv_cache.check_invariants(self.running)

    def _enqueue(self, sequence: Sequence) -> None:
        """Put a sequence that holds no blocks in the queue for what it lacks next."""
        if sequence.num_tokens > sequence.recompute_past_length:
            sequence.invalidate_kv()
        if self._fill_from_encoder_cache(sequence):
            queue = self.encoding
            self._log_encoding_stage(sequence)
        elif sequence.token_ids:
            queue = self.waiting
            sequence.stages.enter("queue")
        else:
            queue = self.encoded
        insort(queue, sequence, key=_queue_order)

    def _log_encoding_stage(self, sequence: Sequence) -> None:
        """Note whether the encoder works for this sequence, or has others' tiles to do first."""
        is_served = any(span.mm_hash in self._scheduled_tiles for span in sequence.spans)
        sequence.stages.enter("encode" if is_served else "queue")

    def _dequeue(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting, self.encoding, self.encoded):
            if sequence in queue:
                queue.remove(sequence)
                break
        self.kv_cache.free(sequence)

    def _requeue_encoding(self, sequence: Sequence) -> None:
        self.encoding.remove(sequence)
        self._enqueue(sequence)

    def _fill_from_encoder_cache(self, sequence: Sequence) -> list[Tile]:
        """Give a sequence the cached embeddings that it needs, and return the tiles still missing.

        A tile that lies wholly within the sequence's cached prefix is not needed.
        """
        unencoded = [span for span in sequence.spans if span.tile is not None]
        if not unencoded:
            return []
        num_cached_tokens = self.kv_cache.longest_cached_prefix(sequence)
        missing = []
        for span in unencoded:
            if span.end <= num_cached_tokens:
                continue
            embeddings = self.encoder_cache.get(span.mm_hash)
            if embeddings is None:
                assert span.tile is not None
                missing.append(span.tile)
            else:
                span.set_embeddings(embeddings)
                self.num_encoder_cache_hits += 1
        return missing

    def _tokens_reserved_for_prefill(self) -> int:
        """Return a quarter of the budget. One of 2 reserves 0, 0, 1 and 1 in successive steps."""
        return (self._max_num_batched_tokens + self._num_steps % 4) // 4

    def _allocate_for_running(self) -> None:
        """Give each running sequence the blocks for its next step, preempting the last for them."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            num_tokens = sequence.num_tokens
            if num_tokens > sequence.recompute_past_length:
                self.preempt(sequence)
                continue
            has_slots = num_tokens <= sequence.blocks.step_limit
            if not has_slots:
                has_slots = self.kv_cache.allocate_slots(sequence)
            if has_slots:
                index += 1
            else:
                self.preempt(self.running[-1])  # This may be the sequence itself.

    def _admit_waiting(self) -> None:
        """Start waiting sequences in order, for as long as there are blocks and places.

        A sequence waits while a running one, its *producer*, is about to compute a part of its
        prefix. So a prefix that arrives many times at once is computed once.
        """
        if not self.waiting or not self._has_place_for(self.waiting[0]):
            return
        producers: dict[str, Sequence] = {}
        for sequence in self.running:
            for block_hash in self.kv_cache.upcoming_hashes(sequence):
                producers[block_hash] = sequence

        for sequence in list(self.waiting):
            if not self._has_place_for(sequence):
                return
            producer = self.kv_cache.find_producer(sequence, producers)
            if producer is not None:
                self.kv_cache.add_fork_point(producer, sequence)
                continue
            missing_tiles = self._fill_from_encoder_cache(sequence)
            if missing_tiles:  # The cached prefix that spared it these has been evicted.
                self.waiting.remove(sequence)
                insort(self.encoding, sequence, key=_queue_order)
                continue
            if len(self.running) >= self._max_num_seqs:
                self.preempt(self.running[-1])
            admitted = self.kv_cache.admit(sequence)
            if not admitted:
                if self._may_displace_last(sequence):
                    self.preempt(self.running[-1])
                return  # If later ones overtook it, a long prompt might never get its blocks.
            self._start(sequence)
            producers |= dict.fromkeys(self.kv_cache.upcoming_hashes(sequence), sequence)

    def _start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_queue_order)
        if sequence.is_decoding:  # Its prefill is one token, which is scheduled with the decodes.
            sequence.stages.enter("prefill")
        if sequence.started_at is None:
            sequence.started_at = time.monotonic()
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self.prompt_tokens_total += sequence.num_tokens
            self.cached_tokens_total += sequence.num_cached_tokens

    def _has_place_for(self, sequence: Sequence) -> bool:
        return len(self.running) < self._max_num_seqs or self._may_displace_last(sequence)

    def _may_displace_last(self, sequence: Sequence) -> bool:
        """Return whether the last running sequence is over its share, and must give way to this."""
        if sequence.over_share or not self.running:
            return False
        last = self.running[-1]
        if not last.over_share or last.request is sequence.request:
            return False
        return _queue_order(sequence) < _queue_order(last)


def _awaits(sequence: Sequence, mm_hash: str) -> bool:
    return any(span.tile is not None and span.mm_hash == mm_hash for span in sequence.spans)

"""Decides which tiles are encoded next, and whose tokens go into the next step.

There are no prefill and decode phases: in each step, a sequence's computed tokens catch up with
its known tokens. Plain bookkeeping, owned by the scheduler thread.
"""

import time
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from cachetools import LRUCache

from engine._models.step import Embeddings, Tile
from engine._ops.paging import KVCacheLayout
from engine._scheduler.kv_cache import KVCache
from engine._scheduler.sequence import Sequence

Scheduled = list[tuple[Sequence, int]]  # how many tokens each sequence computes in a step

_turn = attrgetter("priority", "surplus", "arrival")


class Scheduler:
    """A sequence is in exactly one queue, and each queue is in order of priority, then of arrival.

    Sequences keep their own embeddings, so the encoder cache pins nothing and may be any size.
    One that waits for a tower is not running and holds no block, so it cannot hold up text.

    One request's share is half of the sequences that may run. Its further choices are surplus: they
    use what others leave, and give way to them. As its other choices end, they take their places.
    """

    def __init__(
        self, blocks: int, layout: KVCacheLayout, max_seqs: int, max_tokens: int, encoder_bytes: int
    ) -> None:
        self.kv_cache = KVCache(blocks, layout, max_tokens)
        self.encoder_cache = LRUCache[str, Embeddings](encoder_bytes, attrgetter("nbytes"))
        self.encoding: list[Sequence] = []  # need a tower
        self.waiting: list[Sequence] = []  # need blocks, and fewer than `max_seqs` to be running
        self.running: list[Sequence] = []
        self.encoded: list[Sequence] = []  # asked for embeddings only, and have them
        self.preemptions = self.prompt_tokens = self.cached_tokens = self.encoder_hits = 0
        self._max_seqs = max_seqs
        self._share = max(1, max_seqs // 2)
        self._within_share = Counter[object]()  # sequences, by their request
        self._max_tokens = max_tokens
        self._short_context = layout.short_context
        self._steps = 0

    @property
    def idle(self) -> bool:
        return not (self.encoding or self.waiting or self.running or self.encoded)

    @property
    def has_streams(self) -> bool:
        return any(sequence.uncomputed == 1 for sequence in self.running)

    def prompt_precedes_tiles(self) -> bool:
        """Whether a prompt that can run comes before everything that waits for a tower."""
        return any(
            sequence.uncomputed > 1 and _turn(sequence) < _turn(self.encoding[0])
            for sequence in (self.running if self.encoding else ())
        )

    def has_encoded_enough(self) -> bool:
        """Whether sequences that wait to run hold more embeddings than the cache would."""
        waiting = self.waiting if self.encoding else ()
        held = {span.key: span.embeddings for each in waiting for span in each.spans}
        return (
            sum(each.nbytes for each in held.values() if each is not None)
            > self.encoder_cache.maxsize
        )

    def add(self, sequence: Sequence) -> None:
        if sequence.surplus is None:
            sequence.surplus = self._within_share[sequence.request] >= self._share
            if sequence.request is not None and not sequence.surplus:
                self._within_share[sequence.request] += 1
        if self._outgrows(sequence):
            sequence.lengthen()
        if self._missing(sequence):
            queue = self.encoding
        else:
            queue = self.waiting if sequence.tokens else self.encoded
        insort(queue, sequence, key=_turn)

    def _outgrows(self, sequence: Sequence) -> bool:
        return 0 < self._short_context < len(sequence.tokens) and not sequence.long

    def remove(self, sequence: Sequence) -> None:
        """Release all that the sequence holds. Does nothing if it has left already."""
        had_share = sequence.surplus is False and not sequence.finished
        sequence.finished = True
        self._release(sequence)
        if had_share and sequence.request is not None:
            self._pass_share_on(sequence.request)

    def _pass_share_on(self, request: object) -> None:
        if self._within_share[request] == self._share:
            for queue in (self.running, self.waiting, self.encoding):
                for sequence in queue:
                    if sequence.surplus and sequence.request is request:
                        sequence.surplus = False
                        queue.sort(key=_turn)
                        return
        self._within_share[request] -= 1
        if not self._within_share[request]:
            del self._within_share[request]

    def preempt(self, sequence: Sequence) -> None:
        """It will compute again whatever the cache does not keep of it."""
        self._release(sequence)
        self.preemptions += 1
        self.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting, self.encoding, self.encoded):
            if sequence in queue:
                queue.remove(sequence)
                break
        self.kv_cache.free(sequence)

    def next_tiles(self, budget: int, least: int = 1) -> list[Tile]:
        """The tiles that sequences lack, in order: `least`, and more up to `budget` tokens."""
        tiles: dict[str, Tile] = {}
        for sequence in list(self.encoding):
            if not (missing := self._missing(sequence)):
                self.encoding.remove(sequence)
                self.add(sequence)
            for tile in missing:
                if tile.key not in tiles:
                    if len(tiles) >= least and tile.tokens > budget:
                        return list(tiles.values())
                    tiles[tile.key], budget = tile, budget - tile.tokens
            if len(tiles) >= least and budget <= 0:
                break
        return list(tiles.values())

    def wanting(self, key: str) -> Iterator[Sequence]:
        return (s for s in self.encoding if any(span.tile and span.key == key for span in s.spans))

    def finish_tile(self, key: str, embeddings: Embeddings) -> None:
        if embeddings.nbytes <= self.encoder_cache.maxsize:
            self.encoder_cache[key] = embeddings
        for sequence in list(self.wanting(key)):
            for span in sequence.spans:
                if span.key == key:
                    span.fill(embeddings)
            self.encoding.remove(sequence)
            self.add(sequence)

    def schedule(self, prefill_limit: int) -> Scheduled:
        """Running streams first, then at most `prefill_limit` tokens of prompts, and the rest of
        one picture that attends both ways."""
        self._steps += 1
        self._grow()
        self._admit()
        streams = [each for each in self.running if len(each.tokens) - each.computed == 1]
        only_streams = len(streams) == len(self.running)
        prompts = [] if only_streams else [each for each in self.running if each.uncomputed > 1]
        # Where the streams alone would fill the budget, they take turns and leave prompts a share.
        share = self._max_tokens - ((self._max_tokens + self._steps % 4) // 4 if prompts else 0)
        if len(streams) > share:
            streams = sorted(streams, key=attrgetter("last_step"))[:share]
        counts = dict.fromkeys(streams, 1)
        if prompts and (budget := min(prefill_limit, self._max_tokens - len(streams))):
            counts |= _share_out(prompts, budget)
        for sequence in counts:
            sequence.last_step = self._steps
        return list(counts.items())

    def _missing(self, sequence: Sequence) -> list[Tile]:
        """Its tiles that reach past its cached prefix, and are not in the encoder cache either."""
        spans = [span for span in sequence.spans if span.tile]
        start = self.kv_cache.cached_tokens(sequence) if spans else 0
        needed = [span for span in spans if span.positions[-1] >= start]
        for span in needed:
            if (embeddings := self.encoder_cache.get(span.key)) is not None:
                span.fill(embeddings)
                self.encoder_hits += 1
        return [span.tile for span in needed if span.tile]

    def _grow(self) -> None:
        """Give each sequence room for its next step, preempting the last in turn if need be."""
        for sequence in list(filter(self._outgrows, self.running)) if self._short_context else ():
            self.preempt(sequence)
        for sequence in self.running:  # only its tail is ever cut off
            while sequence.held.room < len(sequence.tokens) and not self.kv_cache.grow(sequence):
                self.preempt(victim := self.running[-1])
                if victim is sequence:
                    return

    def _admit(self) -> None:
        if not self.waiting:
            return
        if len(self.running) >= self._max_seqs and not self._make_way_for(self.waiting[0]):
            return
        cache = self.kv_cache
        leaders = {key: each for each in self.running for key in cache.coming_keys(each)}
        for sequence in list(self.waiting):
            if len(self.running) >= self._max_seqs:
                return
            if cache.follow(sequence, leaders):
                continue  # wait, and share that work
            if self._missing(sequence):  # the prefix that spared it a tile was evicted
                self.waiting.remove(sequence)
                insort(self.encoding, sequence, key=_turn)
                continue
            if not cache.allocate(sequence):
                self._make_way_for(sequence)
                return  # nobody overtakes it, or a long prompt might never get its turn
            if sequence.cached is None:
                sequence.cached, sequence.started_at = sequence.computed, time.monotonic()
                self.prompt_tokens += len(sequence.tokens)
                self.cached_tokens += sequence.computed
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_turn)
            leaders |= dict.fromkeys(cache.coming_keys(sequence), sequence)

    def _make_way_for(self, sequence: Sequence) -> bool:
        """Preempt the last surplus sequence, if this one comes before it. Return whether it did."""
        if sequence.surplus or not self.running:
            return False
        last = self.running[-1]
        if not last.surplus or last.request is sequence.request or _turn(last) < _turn(sequence):
            return False
        self.preempt(last)
        return True


def _share_out(prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
    """Half goes to the first prompt, so that it never starves; the rest to the shortest, so that
    a question does not wait for a book."""
    wanted = {each: min(each.held.room, len(each.tokens)) - each.computed for each in prompts}
    counts = dict.fromkeys(prompts, 0)
    counts[prompts[0]] = min(wanted[prompts[0]], -(-budget // 2))
    budget -= counts[prompts[0]]
    for sequence in sorted(prompts, key=attrgetter("uncomputed")):
        extra = min(budget, wanted[sequence] - counts[sequence])
        counts[sequence] += extra
        budget -= extra
    may_exceed = True
    for sequence in filter(counts.get, prompts):
        start, end = sequence.picture_around(sequence.computed + counts[sequence])
        if may_exceed and start <= sequence.computed < end:
            counts[sequence], may_exceed = end - sequence.computed, False
        else:
            counts[sequence] = start - sequence.computed
    return {sequence: count for sequence, count in counts.items() if count > 0}

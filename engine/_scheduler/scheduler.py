"""Decides which tile is encoded next, and whose tokens go into the next step.

There are no prefill and decode phases: in each step, a sequence's computed tokens catch up with
its known tokens. Plain bookkeeping, owned by the scheduler thread.
"""

from __future__ import annotations

import time
from bisect import insort
from operator import attrgetter
from typing import TYPE_CHECKING

from engine._scheduler.block_pool import BLOCK, Blocks, blocks_for
from engine._scheduler.lru import Lru
from engine._scheduler.sequence import Sequence, Span, Tile

if TYPE_CHECKING:
    from torch import Tensor

Work = list[tuple[Sequence, int]]  # how many tokens each sequence computes in a step

_arrival = attrgetter("arrival")


class Scheduler:
    """A sequence is in exactly one queue, and each queue is in arrival order.

    Sequences keep their own embeddings, so the encoder cache pins nothing and may be any size.
    One that waits for a tower holds no block and no seat, so it cannot hold up a text request.
    """

    def __init__(self, blocks: int, max_seqs: int, max_tokens: int, encoder_bytes: int) -> None:
        self.blocks = Blocks(blocks)
        self.encoder_cache: Lru[Tensor] = Lru(encoder_bytes)
        self.encoding: list[Sequence] = []  # need a tower
        self.waiting: list[Sequence] = []  # need a seat and blocks
        self.running: list[Sequence] = []
        self.encoded: list[Sequence] = []  # asked for embeddings only, and have them
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0
        self._max_seqs = max_seqs
        self._max_tokens = max_tokens
        self._steps = 0

    @property
    def idle(self) -> bool:
        return not (self.encoding or self.waiting or self.running or self.encoded)

    @property
    def has_streams(self) -> bool:
        return any(sequence.behind == 1 for sequence in self.running)

    def prompt_precedes_tiles(self) -> bool:
        """Whether a prompt that can run arrived before everything that waits for a tower."""
        return any(
            sequence.behind > 1 and sequence.arrival < self.encoding[0].arrival
            for sequence in (self.running if self.encoding else ())
        )

    def add(self, sequence: Sequence) -> None:
        if self._missing(sequence, len(self._prefix(sequence)) * BLOCK):
            queue = self.encoding
        else:
            queue = self.waiting if sequence.tokens else self.encoded
        insort(queue, sequence, key=_arrival)

    def remove(self, sequence: Sequence) -> None:
        """Release all that the sequence holds. Does nothing if it has left already."""
        sequence.left = True
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting, self.encoding, self.encoded):
            if sequence in queue:
                queue.remove(sequence)
                break
        self.blocks.release(sequence.blocks)
        sequence.blocks = []

    def next_tile(self) -> Tile | None:
        """The first tile that the oldest sequence lacks."""
        while self.encoding:
            sequence = self.encoding[0]
            if span := self._missing(sequence, len(self._prefix(sequence)) * BLOCK):
                return span.tile
            self.add(self.encoding.pop(0))
        return None

    def tiles_after(self, first: Tile, budget: int) -> list[Tile]:
        """`first`, and the next in arrival order, up to `budget` embeddings in all."""
        tiles, budget = {first.key: first}, budget - first.tokens
        for sequence in self.encoding if budget > 0 else ():
            start = len(self._prefix(sequence)) * BLOCK
            self._missing(sequence, start)
            for span in sequence.spans:
                if span.tile and span.key not in tiles and span.positions[-1] >= start:
                    if (budget := budget - span.tile.tokens) < 0:
                        return list(tiles.values())
                    tiles[span.key] = span.tile
        return list(tiles.values())

    def wanting(self, key: str) -> list[Sequence]:
        return [sequence for sequence in self.encoding if _wants(sequence, key)]

    def is_wanted(self, key: str) -> bool:
        return any(_wants(sequence, key) for sequence in self.encoding)

    def finish_tile(self, key: str, embeddings: Tensor) -> None:
        self.encoder_cache.put(key, embeddings, embeddings.nbytes)
        for sequence in self.wanting(key):
            for span in sequence.spans:
                if span.key == key:
                    span.fill(embeddings)
            self.encoding.remove(sequence)
            self.add(sequence)

    def schedule(self, prefill_limit: int) -> Work:
        """Running streams first, then at most `prefill_limit` tokens of prompts."""
        self._steps += 1
        self._grow()
        self._admit()
        streams = [sequence for sequence in self.running if sequence.behind == 1]
        prompts = [sequence for sequence in self.running if sequence.behind > 1]
        # Where the streams alone would fill the budget, they take turns and leave prompts a share.
        seats = self._max_tokens - ((self._max_tokens + self._steps % 4) // 4 if prompts else 0)
        if len(streams) > seats:
            streams = sorted(streams, key=attrgetter("served"))[:seats]
        counts = dict.fromkeys(streams, 1)
        budget = min(prefill_limit, self._max_tokens - len(streams))
        if prompts and budget:
            # Half goes to the oldest prompt, so that it never starves; the rest to the shortest,
            # so that a question does not wait for a book.
            counts[prompts[0]] = min(prompts[0].behind, -(-budget // 2))
            budget -= counts[prompts[0]]
            for sequence in sorted(prompts, key=attrgetter("behind")):
                if extra := min(budget, sequence.behind - counts.get(sequence, 0)):
                    counts[sequence] = counts.get(sequence, 0) + extra
                    budget -= extra
        for sequence in counts:
            sequence.served = self._steps
        return list(counts.items())

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that a step computed `count` more tokens."""
        first = sequence.computed // BLOCK
        sequence.computed += count
        sequence.extend_keys()
        for index in range(first, min(sequence.computed // BLOCK, len(sequence.keys))):
            self.blocks.publish(sequence.blocks[index], sequence.keys[index])

    def _prefix(self, sequence: Sequence) -> list[int]:
        # The last token is always computed, as its logits are needed.
        return self.blocks.find(sequence.keys[: (len(sequence.tokens) - 1) // BLOCK])

    def _missing(self, sequence: Sequence, start: int) -> Span | None:
        """The first span that reaches past `start` and is not in the encoder cache either."""
        missing = None
        for span in sequence.spans:
            if span.embeddings is None and span.positions[-1] >= start:
                if (embeddings := self.encoder_cache.get(span.key)) is not None:
                    span.fill(embeddings)
                else:
                    missing = missing or span
        return missing

    def _grow(self) -> None:
        """Give each stream room for its next token, preempting the youngest if need be."""
        for sequence in self.running:  # only its tail is ever cut off
            while len(sequence.blocks) * BLOCK < len(sequence.tokens):
                if fresh := self.blocks.take([], 1):
                    sequence.blocks += fresh
                    continue
                victim = self.running[-1]
                self._release(victim)
                victim.computed = 0
                self.preemptions += 1
                self.add(victim)
                if victim is sequence:
                    return

    def _admit(self) -> None:
        if not self.waiting:
            return
        coming = {key for sequence in self.running for key in _next_key(sequence)}
        for sequence in list(self.waiting):
            if len(self.running) >= self._max_seqs:
                return
            prefix = self._prefix(sequence)
            start = len(prefix) * BLOCK
            if start + BLOCK < len(sequence.tokens) and coming & set(_next_key(sequence, start)):
                continue  # another is computing its next block: wait, and share it
            if self._missing(sequence, start):  # the prefix that spared it a tile was evicted
                self.waiting.remove(sequence)
                insort(self.encoding, sequence, key=_arrival)
                continue
            blocks = self.blocks.take(prefix, blocks_for(len(sequence.tokens)) - len(prefix))
            if blocks is None:
                return  # nobody overtakes it, or a long prompt might never get its turn
            sequence.blocks, sequence.computed = blocks, start
            if sequence.cached is None:
                sequence.cached, sequence.started_at = start, time.monotonic()
                self.prompt_tokens += len(sequence.tokens)
                self.cached_tokens += start
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_arrival)
            coming.update(_next_key(sequence))


def _wants(sequence: Sequence, key: str) -> bool:
    return any(span.key == key and span.embeddings is None for span in sequence.spans)


def _next_key(sequence: Sequence, start: int | None = None) -> list[str]:
    """The key of the block that the sequence fills next, if that block is known in full."""
    index = (sequence.computed if start is None else start) // BLOCK
    return sequence.keys[index : index + 1]

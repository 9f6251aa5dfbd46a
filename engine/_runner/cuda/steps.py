"""Pads a step to one of a few sizes, so that any mix of streams, prompts and media replays."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine._models.decoder import Decoder
from engine._models.step import HostStep, Step
from engine._ops.operands import Cache
from engine._ops.paging import BLOCK, blocks_for
from engine._ops.reference import Ops
from engine._runner.cuda.graphs import Graphs, batch_sizes
from engine._runner.cuda.mirror import Mirror
from engine._runner.cuda.streams import Stream

_COLUMNS = 7  # a token's id, position, three rope positions, sequence and media row
_TWINS = 3  # a step may be written while the two before it are on their way


class Size(NamedTuple):
    """With fewer sequences than rows, it takes prompts and media too."""

    rows: int
    sequences: int


def _mixed_rows(most: int) -> list[int]:
    rows = [32]
    while rows[-1] < most:
        rows.append(rows[-1] + max(32 if rows[-1] < 256 else 64, rows[-1] // 1024 * 64))
    return [*rows[:-1], most]


class Steps:
    """`sampled` has the tokens of the step before. A step leaves all its rows in `states`, and its
    output rows in `hidden`."""

    def __init__(
        self,
        decoder: Decoder,
        ops: Ops,
        stream: Stream,
        sampled: Tensor,
        hidden: Tensor,
        tokens: int,
        context: int,
        media_width: int,
    ) -> None:
        self._decoder, self._ops, self._stream = decoder, ops, stream
        self._sampled, self._hidden = sampled, hidden
        self._sequences, self._tokens = len(hidden), max(tokens, len(hidden) + 2)
        self._rows = Mirror(sampled.new_zeros(_COLUMNS * self._tokens + len(hidden) + 1), _TWINS)
        self._width = blocks_for(max(context, self._tokens))
        self._tables = Mirror(sampled.new_zeros(len(hidden) + 1, self._width), _TWINS)
        self._media = [hidden.new_zeros(self._tokens, media_width)] if media_width else []
        self.states = hidden.new_zeros(self._tokens, decoder.width)
        self._graphs = Graphs[Size]("steps", ops, stream)
        self._caches: list[Cache] = []

    def allocate(self, blocks: int) -> None:
        self._caches = []  # first, as there may be no room for both
        self._caches, self._padding_block = self._decoder.allocate_cache(blocks + 1), blocks
        # Each token has a place of its own in the cache, and padding is one more sequence.
        most = min(self._tokens, blocks * BLOCK + 2)
        self._streams = [Size(n, n) for n in batch_sizes(min(self._sequences, blocks * BLOCK))]
        self._mixed = [Size(n, min(n - 1, self._sequences + 1)) for n in _mixed_rows(most)]

    def try_largest(self) -> None:
        """On a cache of its own."""
        self.allocate(blocks_for(self._tokens))
        self._rehearse(self._mixed[-1], 0)
        with self._ops.checking():
            self._forward(self._mixed[-1])

    def capture(self) -> None:
        """Before any request: this writes to the first blocks of the cache."""
        sizes = sorted(self._streams + self._mixed, reverse=True)
        self._graphs.capture(sizes, self._forward, self._rehearse, self._can_capture)

    def _can_capture(self) -> bool:
        return self._ops.can_capture("attention")

    def close(self) -> None:
        self._graphs.clear()

    def run(self, step: HostStep) -> None:
        rows, sequences = len(step.token_ids), len(step.block_tables)
        if rows == len(step.output_rows) and not step.embeddings:
            size = self._streams[bisect_left(self._streams, (rows,))]
        else:
            size = self._mixed[bisect_left(self._mixed, (max(rows, sequences + 2),))]
        self._load(size, step)
        self._graphs.run(size, self._forward)

    def _load(self, size: Size, step: HostStep) -> None:
        """Padding writes to a block that nobody reads, and sees only itself."""
        rows, (sequences, width) = len(step.token_ids), step.block_tables.shape
        flat = self._rows.array(_COLUMNS * size.rows + size.sequences)
        flat[:] = 0
        padded = flat[: _COLUMNS * size.rows].reshape(_COLUMNS, -1)
        padded[:2, :rows], padded[2:5, :rows] = (
            (step.token_ids, step.positions),
            step.rope_positions,
        )
        padded[5], padded[6] = sequences, -1
        padded[5:, :rows] = step.sequences, step.media_rows
        flat[padded.size :][: len(step.output_rows)] = step.output_rows
        if size.rows == size.sequences:
            padded[5] = np.arange(size.rows)
        # Columns further right have old values, but lie past every sequence's last position.
        tables = self._tables.array(size.sequences, min(1 << width.bit_length(), self._width))
        tables[:sequences, :width], tables[sequences:, 0] = step.block_tables, self._padding_block
        self._rows.send()
        self._tables.send()
        first = 0
        for piece in step.embeddings:
            target = self._media[0][first : (first := first + len(piece))]
            self._ops.send(piece if piece.is_cpu else self._stream.borrow(piece), target)

    def _forward(self, size: Size) -> Tensor:
        flat, end = self._rows.buffer, _COLUMNS * size.rows
        columns, outputs = flat[:end].view(_COLUMNS, -1), flat[end:][: size.sequences]
        ids, positions, *_, sequences, media_rows = columns
        ids = torch.where(ids < 0, self._sampled[(-1 - ids).clamp(min=0)].clamp(min=0), ids)
        tables, outputs = self._tables.buffer[: size.sequences], outputs[: self._sequences]
        media = self._media if size.rows > size.sequences else []
        paged = (positions, tables, outputs[:0], tables[:, :0], tables[:, :0])
        step = Step(ids, positions, columns[2:5], sequences, *paged, outputs, media_rows, media)
        states = self.states[: size.rows].copy_(self._decoder.forward(step, self._caches))
        return torch.index_select(states, 0, outputs, out=self._hidden[: len(outputs)])

    def _rehearse(self, size: Size, seed: int) -> None:
        """One text in the first blocks, whose first tokens pass for streams and the rest, if the
        size is mixed, for a prompt with media. It reads only what it has written."""
        random, rows = np.random.default_rng(seed), np.arange(size.rows, dtype=np.int32)
        mixed = size.rows > size.sequences
        count = max(1, size.sequences // 2) if mixed else size.rows
        ids = random.integers(self._decoder.vocabulary, size=size.rows, dtype=np.int32)
        tables = np.tile(rows[: blocks_for(size.rows)], (count, 1))
        outputs, media_rows = np.append(rows[: count - 1], rows[-1]), np.where(rows % 2, 0, -1)
        noise = [torch.from_numpy(random.normal(0, 0.1, (1, m.shape[1]))) for m in self._media]
        sequences, rope = rows.clip(max=count - 1), np.tile(rows, (3, 1))
        self._stream.mark().synchronize()  # nothing else keeps rehearsals from running ahead
        paged = (rows, tables, rows[:0], tables[:, :0], tables[:, :0])
        self._load(size, Step(ids, rows, rope, sequences, *paged, outputs, media_rows, noise))

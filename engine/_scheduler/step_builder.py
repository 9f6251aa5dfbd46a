"""Lays the work of a step out as the decoder takes it, on the host."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine._scheduler.scheduler import Work
from engine._scheduler.sequence import Sequence


class HostBatch(NamedTuple):
    rows: NDArray[np.int32]  # [6, tokens]; see `Decoder.forward`
    tables: NDArray[np.int32]  # [sequences, blocks]
    media: list[tuple[NDArray[np.int64], Tensor]]
    last_rows: dict[Sequence, int]  # of each sequence that catches up


def lay_out(work: Work) -> HostBatch:
    rows = np.empty((6, sum(count for _, count in work)), np.int32)
    tables = np.zeros((len(work), max(len(sequence.blocks) for sequence, _ in work)), np.int32)
    batch, first = HostBatch(rows, tables, [], {}), 0
    for index, (sequence, count) in enumerate(work):
        start, end, grid = sequence.computed, sequence.computed + count, sequence.rope
        tables[index, : len(sequence.blocks)] = sequence.blocks
        if count == 1 and start >= grid.shape[1]:  # the usual case, kept cheap
            turn = start + sequence.rope_shift
            rows[:, first] = (sequence.tokens[start], start, index, turn, turn, turn)
        else:
            own = rows[:, first : first + count]
            own[0], own[1], own[2] = sequence.tokens[start:end], np.arange(start, end), index
            own[3:] = own[1] + sequence.rope_shift
            own[3:, : max(0, grid.shape[1] - start)] = grid[:, start:end]
        for span, inside in sequence.spans_within(start, end):
            assert span.embeddings is not None
            places = np.array(span.positions[inside]) + (first - start)
            batch.media.append((places, span.embeddings[inside]))
        first += count
        if count == sequence.behind:
            batch.last_rows[sequence] = first - 1
    return batch

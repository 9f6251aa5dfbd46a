"""Turns what was scheduled into the plain data that a runner takes."""

import numpy as np

from engine._models.step import HostStep, Step
from engine._scheduler.scheduler import Scheduled
from engine._scheduler.sequence import Sequence


def build_step(scheduled: Scheduled) -> tuple[HostStep, list[Sequence]]:
    """The step, and the sequence of each output row: those that catch up with their tokens."""
    tables = np.zeros((len(scheduled), max(len(s.blocks) for s, _ in scheduled)), np.int32)
    rope = np.empty((3, sum(count for _, count in scheduled)), np.int32)
    ids, positions, shifts, sequences, media_rows = (list[int]() for _ in range(5))
    embeddings, grids, outputs = [], [], {}
    for index, (sequence, count) in enumerate(scheduled):
        first, start, end = len(ids), sequence.computed, sequence.computed + count
        tables[index, : len(sequence.blocks)] = sequence.blocks
        ids += sequence.tokens[start:end]
        positions += range(start, end)
        shifts += [sequence.rope_shift] * count
        sequences += [index] * count
        if start < sequence.rope.shape[1]:
            grids.append((first, sequence.rope[:, start:end]))
        for span, inside in sequence.spans_within(start, end):
            assert span.embeddings is not None
            media_rows += [first + at - start for at in span.positions[inside]]
            embeddings.append(span.embeddings[inside])
        if count == sequence.uncomputed:
            outputs[sequence] = len(ids) - 1
    rope[:] = np.add(positions, shifts)
    for first, grid in grids:
        rope[:, first : first + grid.shape[1]] = grid
    step = Step(
        token_ids=np.array(ids, np.int32),
        positions=np.array(positions, np.int32),
        rope_positions=rope,
        sequences=np.array(sequences, np.int32),
        block_tables=tables,
        output_rows=np.array(list(outputs.values()), np.int32),
        media_rows=np.array(media_rows, np.int32),
        embeddings=embeddings,
    )
    return step, list(outputs)

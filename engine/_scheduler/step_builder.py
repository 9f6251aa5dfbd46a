"""Turns what was scheduled into the plain data that a runner takes."""

from itertools import compress

import numpy as np

from engine._models.step import HostStep, Step
from engine._scheduler.scheduler import Scheduled
from engine._scheduler.sequence import Sequence


def build_step(scheduled: Scheduled) -> tuple[HostStep, list[Sequence]]:
    """The step, and the sequence of each output row: those that catch up with their tokens."""
    sequences = [sequence for sequence, _ in scheduled]
    counts, starts, lengths, shifts, media_ends, held = np.array(
        [
            [count for _, count in scheduled],
            [each.computed for each in sequences],
            [len(each.tokens) for each in sequences],
            [each.rope_shift for each in sequences],
            [each.media_end for each in sequences],
            [len(each.blocks) for each in sequences],
        ],
        np.int32,
    )
    ends = counts.cumsum(dtype=np.int32)
    offsets = ends - counts - starts  # from a token's position to its row
    owners = np.arange(len(sequences), dtype=np.int32).repeat(counts)
    positions = np.arange(len(owners), dtype=np.int32) - offsets[owners]
    rope = np.tile(positions + shifts[owners], (3, 1))
    tables = np.zeros((len(sequences), held.max()), np.int32)
    blocks = np.frombuffer(b"".join([each.blocks for each in sequences]), np.int32)
    tables[np.arange(tables.shape[1]) < held[:, None]] = blocks

    media_rows, embeddings, taken = np.full_like(positions, -1), [], 0
    for index in np.flatnonzero(starts < media_ends).tolist():
        (sequence, count), offset = scheduled[index], offsets[index]
        start, end = sequence.computed, sequence.computed + count
        grid = sequence.rope[:, start:end]
        rope[:, offset + start : offset + start + grid.shape[1]] = grid
        for span, inside in sequence.spans_within(start, end):
            assert span.embeddings is not None
            rows = offset + np.array(span.positions[inside])
            media_rows[rows] = np.arange(taken, taken := taken + len(rows))
            embeddings.append(span.embeddings[inside])

    ids = [id_ for each, n in scheduled for id_ in each.tokens[each.computed : each.computed + n]]
    caught_up = starts + counts == lengths
    step = Step(
        token_ids=np.array(ids, np.int32),
        positions=positions,
        rope_positions=rope,
        sequences=owners,
        block_tables=tables,
        output_rows=ends[caught_up] - 1,
        media_rows=media_rows,
        embeddings=embeddings,
    )
    return step, list(compress(sequences, caught_up.tolist()))

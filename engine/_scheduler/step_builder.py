"""Turns what was scheduled into the plain data that a runner takes."""

from array import array
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from engine._models.step import HostStep, Step
from engine._sampling.readout import Probe
from engine._scheduler.scheduler import Scheduled
from engine._scheduler.sequence import Sequence


def build_step(scheduled: Scheduled) -> tuple[HostStep, list[Sequence]]:
    """The step, and the sequence of each output row: those that catch up and want a token."""
    sequences = [sequence for sequence, _ in scheduled]
    counts, starts, lengths, shifts, media_ends, window_starts, are_long, adapters = np.array(
        [
            [count for _, count in scheduled],
            [each.computed for each in sequences],
            [len(each.tokens) for each in sequences],
            [each.rope_shift for each in sequences],
            [each.media_end for each in sequences],
            [each.held.window_start for each in sequences],
            [each.long for each in sequences],
            [each.adapter for each in sequences],
        ],
        np.int32,
    )
    ends = counts.cumsum(dtype=np.int32)
    offsets = ends - counts - starts  # from a token's position to its row
    owners = np.arange(len(sequences), dtype=np.int32).repeat(counts)
    positions = np.arange(len(owners), dtype=np.int32) - offsets[owners]
    rope = np.tile(positions + shifts[owners], (3, 1))
    rope[2, are_long[owners] > 0] = -1
    held = [each.held for each in sequences]

    last_visible = positions.copy()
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
            if span.two_way:
                last_visible[rows] = span.positions[-1]

    ids = [id_ for each, n in scheduled for id_ in each.tokens[each.computed : each.computed + n]]
    caught_up = starts + counts == lengths
    caught_up[[n for n, each in enumerate(sequences) if each.readout and not each.reply]] = False
    step = Step(
        token_ids=np.array(ids, np.int32),
        positions=positions,
        rope_positions=rope,
        sequences=owners,
        last_visible=last_visible,
        block_tables=_table([each.blocks for each in held]),
        window_starts=window_starts,
        window_tables=_table([each.window for each in held]),
        state_tables=_table([each.state + each.source for each in held]),
        output_rows=ends[caught_up] - 1,
        media_rows=media_rows,
        adapters=adapters[owners],
        embeddings=embeddings,
        probed=any(each.readout for each in sequences),
    )
    return step, list(compress(sequences, caught_up.tolist()))


def build_probes(scheduled: Scheduled) -> dict[Sequence, Probe]:
    """For each sequence whose readout asks for some of that step's rows, which it moves past."""
    probes, row = {}, 0
    for sequence, count in scheduled:
        if readout := sequence.readout:
            offset, end = row - sequence.computed, min(readout.end, sequence.computed + count)
            if readout.start < end:
                probes[sequence] = readout.probe(range(offset + readout.start, offset + end))
                readout.start = end
        row += count
    return probes


def _table(rows: "list[array[int]]") -> NDArray[np.int32]:
    lengths = np.fromiter(map(len, rows), np.int32)
    table = np.zeros((len(rows), lengths.max()), np.int32)
    table[np.arange(table.shape[1]) < lengths[:, None]] = np.frombuffer(b"".join(rows), np.int32)
    return table

"""Turns what was scheduled into the plain data that a runner takes."""

from array import array
from itertools import compress
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from engine._models.step import HostStep, Step
from engine._pooling.pooler import HiddenStateQuery
from engine._scheduler.scheduler import Scheduled
from engine._scheduler.sequence import Sequence, Span
from engine._scheduler.speculation import Drafts


class _Media:
    """Gathers a step's `media_rows` and `embeddings`."""

    def __init__(self, rows: int) -> None:
        self.rows, self._taken = np.full(rows, -1, np.int32), 0
        self.embeddings: list[Any] = []  # tensors

    def add(
        self, sequence: Sequence, start: int, end: int, offset: int
    ) -> list[tuple[Span, NDArray[np.intp]]]:
        """Its tokens from `start` to `end`, each in the row `offset` further. Each span's rows."""
        placed = []
        for span, inside in sequence.spans_within(start, end):
            assert span.embeddings is not None
            rows = offset + np.array(span.positions[inside])
            self.rows[rows] = self._taken + np.arange(len(rows))
            self._taken += len(rows)
            self.embeddings.append(span.embeddings[inside])
            placed.append((span, rows))
        return placed


def with_drafts(scheduled: Scheduled, drafts: Drafts) -> Scheduled:
    return [(each, n + len(drafts.get(each, ()))) for each, n in scheduled] if drafts else scheduled


def build_step(scheduled: Scheduled, drafts: Drafts) -> tuple[HostStep, list[Sequence]]:
    """The step, and the sequences that catch up and want a token. Each of those has an output row,
    and one more for each token of its draft, which its count includes."""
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
    media = _Media(len(positions))
    for index in np.flatnonzero(starts < media_ends).tolist():
        (sequence, count), offset = scheduled[index], offsets[index]
        start, end = sequence.computed, sequence.computed + count
        grid = sequence.rope[:, start:end]
        rope[:, offset + start : offset + start + grid.shape[1]] = grid
        for span, rows in media.add(sequence, start, end, offset):
            if span.bidirectional:
                last_visible[rows] = span.positions[-1]

    ids = [id_ for each, n in scheduled for id_ in each.tokens[each.computed : each.computed + n]]
    caught_up = starts + counts >= lengths
    caught_up[[n for n, each in enumerate(sequences) if each.pooler and not each.reply]] = False
    output_rows = ends[caught_up] - 1
    if drafts:
        beyond = np.flatnonzero(positions >= lengths[owners])
        guesses = (guess for each in sequences for guess in drafts.get(each, ()))
        for row, guess in zip(beyond.tolist(), guesses, strict=True):
            ids.insert(row, guess.token)
        output_rows = np.union1d(output_rows, beyond - 1).astype(np.int32)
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
        output_rows=output_rows,
        media_rows=media.rows,
        adapters=adapters[owners],
        embeddings=media.embeddings,
        queried=any(each.pooler for each in sequences),
    )
    return step, list(compress(sequences, caught_up.tolist()))


def build_drafting(step: HostStep, scheduled: Scheduled, wanting: list[Sequence]) -> HostStep:
    """For the draft head, once that step has been sampled. It gives a guess for each of `wanting`.

    A row that was rejected, or whose sequence has ended, gets any token.
    """
    ids, media = np.zeros_like(step.token_ids), _Media(len(step.token_ids))
    row, outputs, wanted = 0, [], set(wanting)
    for sequence, count in scheduled:
        start = int(step.positions[row]) + 1
        if not sequence.finished:
            following = sequence.tokens[start : start + count]
            ids[row : row + len(following)] = following
            if start < sequence.media_end:
                media.add(sequence, start, start + count, row - start)
            if sequence in wanted:
                outputs.append(row + len(following) - 1)
        row += count
    inputs = {"token_ids": ids, "media_rows": media.rows, "embeddings": media.embeddings}
    return replace(
        step, **inputs, output_rows=np.array(outputs, np.int32), queried=False, drafting=True
    )


def build_queries(scheduled: Scheduled) -> dict[Sequence, HiddenStateQuery]:
    """For each sequence whose pooler asks for some of that step's rows, which it moves past."""
    queries, row = {}, 0
    for sequence, count in scheduled:
        if pooler := sequence.pooler:
            offset, end = row - sequence.computed, min(pooler.end, sequence.computed + count)
            if pooler.start < end:
                queries[sequence] = pooler.query(range(offset + pooler.start, offset + end))
                pooler.start = end
        row += count
    return queries


def _table(rows: "list[array[int]]") -> NDArray[np.int32]:
    lengths = np.fromiter(map(len, rows), np.int32)
    table = np.zeros((len(rows), lengths.max()), np.int32)
    table[np.arange(table.shape[1]) < lengths[:, None]] = np.frombuffer(b"".join(rows), np.int32)
    return table

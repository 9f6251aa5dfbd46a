"""Turns a plan into the arrays that a runner takes. It runs on the scheduler thread.

This is on the path of every step, so it works on whole arrays, and loops only over sequences with
media or drafts.
"""

from array import array
from collections.abc import Mapping
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine._models.step import HostStep, Step, pending_token_id
from engine._pooling.pooler import HiddenStateQuery
from engine._scheduler.plan import StepPlan
from engine._scheduler.sequence import Sequence, Span

Ints: TypeAlias = NDArray[np.int32]


class MediaRows:
    """Gathers a step's `media_rows` and `embeddings`."""

    def __init__(self, num_rows: int) -> None:
        self.rows = np.full(num_rows, -1, np.int32)
        self.embeddings: list[Any] = []  # These are tensors.
        self._num_embeddings = 0

    def add(
        self, sequence: Sequence, start: int, end: int, first_row: int
    ) -> list[tuple[Span, NDArray[np.intp]]]:
        """Add the media among a sequence's tokens in that range, and return each span's rows."""
        placed = []
        for span, embedding_rows in sequence.spans_within(start, end):
            assert span.embeddings is not None
            rows = np.array(span.positions[embedding_rows]) + (first_row - start)
            self.rows[rows] = self._num_embeddings + np.arange(len(rows))
            self._num_embeddings += len(rows)
            self.embeddings.append(span.embeddings[embedding_rows])
            placed.append((span, rows))
        return placed


def build_step(
    plan: StepPlan, pending_rows: Mapping[Sequence, int]
) -> tuple[HostStep, list[Sequence]]:
    """Return the step's inputs, and the sequences that get a token from it.

    Each of those has an output row, and one more for each token of its draft. `pending_rows` says
    where the tokens that are still unread lie among the samples of the step before.
    """
    sequences = list(plan.num_scheduled_tokens)
    tables = [sequence.blocks for sequence in sequences]
    # These have one entry for each sequence.
    counts = _ints(list(plan.num_scheduled_tokens.values()))
    starts = _ints([sequence.num_computed_tokens for sequence in sequences])
    lengths = _ints([sequence.num_tokens for sequence in sequences])
    rope_shifts = _ints([sequence.rope.shift for sequence in sequences])
    longrope_thresholds = _ints([sequence.rope.longrope_threshold for sequence in sequences])
    media_ends = _ints([sequence.media_end for sequence in sequences])
    adapters = _ints([sequence.adapter_number for sequence in sequences])
    prompt_lengths = _ints([sequence.num_prompt_tokens for sequence in sequences])
    end_rows = counts.cumsum(dtype=np.int32)
    first_rows = end_rows - counts
    row_owners = np.arange(len(sequences), dtype=np.int32).repeat(counts)
    positions = np.arange(len(row_owners), dtype=np.int32) + (starts - first_rows)[row_owners]

    # These start out as they are for text. Media then overwrites its own rows.
    rope_positions = np.tile(positions + rope_shifts[row_owners], (3, 1))
    last_visible = positions.copy()
    media = MediaRows(len(positions))
    for index in np.flatnonzero(starts < media_ends).tolist():
        sequence = sequences[index]
        first_row = int(first_rows[index])
        start = sequence.num_computed_tokens
        end = start + plan.num_scheduled_tokens[sequence]
        explicit = sequence.rope.explicit[:, start:end]
        rope_positions[:, first_row : first_row + explicit.shape[1]] = explicit
        for span, rows in media.add(sequence, start, end, first_row):
            if span.bidirectional:
                last_visible[rows] = span.end - 1

    gets_token = starts + counts >= lengths
    has_poolers = False
    for index, sequence in enumerate(sequences):
        if sequence.pooler:
            has_poolers = True
            gets_token[index] &= sequence.reply is not None
    output_rows = end_rows[gets_token] - 1
    if plan.drafts:
        # The logits of the row before a draft token decide whether that token is accepted.
        draft_rows = np.flatnonzero(positions >= lengths[row_owners])
        output_rows = np.union1d(output_rows, draft_rows - 1).astype(np.int32)

    step = Step(
        token_ids=_input_ids(plan, pending_rows),
        positions=positions,
        rope_positions=rope_positions,
        uses_long_rope=(lengths > longrope_thresholds).astype(np.int32)[row_owners],
        sequences=row_owners,
        last_visible=last_visible,
        prompt_lengths=prompt_lengths[row_owners],
        block_tables=_padded([blocks.block_table for blocks in tables]),
        window_starts=_ints([blocks.window_start for blocks in tables]),
        window_tables=_padded([blocks.window_table for blocks in tables]),
        state_tables=_padded(
            [blocks.state + (blocks.saved_state or blocks.state) for blocks in tables]
        ),
        output_rows=output_rows,
        media_rows=media.rows,
        adapters=adapters[row_owners],
        embeddings=media.embeddings,
        queried=has_poolers,
    )
    return step, list(compress(sequences, gets_token.tolist()))


def token_ids_between(
    sequence: Sequence, start: int, end: int, pending_rows: Mapping[Sequence, int]
) -> list[int]:
    """Return a sequence's tokens in that range as a step names them, with any pending one."""
    token_ids = sequence.token_ids[start:end]
    if sequence.num_pending_tokens and start <= len(sequence.token_ids) < end:
        token_ids.append(pending_token_id(pending_rows[sequence]))
    return token_ids


def take_queries(plan: StepPlan) -> dict[Sequence, HiddenStateQuery]:
    """Return the rows of this step that each pooler wants, and move the poolers past them."""
    queries = {}
    first_row = 0
    for sequence, num_tokens in plan.num_scheduled_tokens.items():
        pooler = sequence.pooler
        if pooler:
            end = min(pooler.end, sequence.num_computed_tokens + num_tokens)
            if pooler.start < end:
                offset = first_row - sequence.num_computed_tokens  # from a position to its row
                queries[sequence] = pooler.query(range(offset + pooler.start, offset + end))
                pooler.start = end
        first_row += num_tokens
    return queries


def _input_ids(plan: StepPlan, pending_rows: Mapping[Sequence, int]) -> Ints:
    token_ids = []
    for sequence, num_tokens in plan.num_scheduled_tokens.items():
        start = sequence.num_computed_tokens
        if start == len(sequence.token_ids):  # This is a GPU's usual decode.
            token_ids.append(pending_token_id(pending_rows[sequence]))
        else:
            token_ids += token_ids_between(sequence, start, start + num_tokens, pending_rows)
        if sequence in plan.drafts:
            token_ids += [draft.token for draft in plan.drafts[sequence]]
    return _ints(token_ids)


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)


def _padded(rows: "list[array[int]]") -> Ints:
    """Return the rows as one table, with zeros after the shorter ones."""
    lengths = np.fromiter(map(len, rows), np.int32)
    table = np.zeros((len(rows), lengths.max()), np.int32)
    is_filled = np.arange(table.shape[1]) < lengths[:, None]
    table[is_filled] = np.frombuffer(b"".join(rows), np.int32)
    return table

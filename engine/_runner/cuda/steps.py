"""Pads a step to one of a few sizes, so that any mix of decodes, prefills and media replays."""

from bisect import bisect_left
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from engine._models.decoder import Decoder
from engine._models.step import HostStep, Step
from engine._ops.device import DeviceOps
from engine._ops.operands import Cache
from engine._ops.paging import BLOCK_SIZE, blocks_for
from engine._runner.cuda.dummy_run import DummyRun
from engine._runner.cuda.graphs import Graphs, batch_sizes
from engine._runner.cuda.memory import GpuMemory
from engine._runner.cuda.staging_buffer import StagingBuffer
from engine._runner.cuda.streams import CudaStream

A = TypeVar("A", Tensor, NDArray[Any])

# A token has its id, position and last visible position, three rotary positions, its sequence,
# media row and adapter, and whether it uses LongRoPE's long frequencies.
_COLUMNS = 10
_NUM_STAGING_SLOTS = 3  # a step may be written while the two before it are on their way


class StepSize(NamedTuple):
    """With fewer sequences than rows, it takes prefills and media too."""

    rows: int
    sequences: int
    drafting: bool = False


def _mixed_rows(most: int) -> list[int]:
    rows = [32]
    while rows[-1] < most:
        rows.append(rows[-1] + max(32 if rows[-1] < 256 else 64, rows[-1] // 1024 * 64))
    return [*rows[:-1], most]


def _as_decodes(step: HostStep) -> HostStep:
    """Each row of a draft as a sequence, so that it meets the kernels that it would meet alone."""
    owners, names = (
        step.sequences,
        ("block_tables", "window_starts", "window_tables", "state_tables"),
    )
    tables = {name: getattr(step, name)[owners] for name in names}
    return replace(step, sequences=np.arange(len(owners), dtype=np.int32), **tables)


class Steps:
    """`sampled` has the tokens of the step before. A step leaves all its rows in `states`, and its
    output rows in `hidden`."""

    def __init__(
        self,
        decoder: Decoder,
        ops: DeviceOps,
        stream: CudaStream,
        sampled: Tensor,
        hidden: Tensor,
        tokens: int,
        context: int,
        media_width: int,
    ) -> None:
        self._decoder, self._ops, self._stream = decoder, ops, stream
        self._sampled, self._hidden = sampled, hidden
        self._sequences, self._tokens = len(hidden), max(tokens, len(hidden) + 2)
        self._layout = layout = decoder.layout
        most = len(hidden) + 1  # padding is one more sequence
        self._rows = StagingBuffer(
            sampled.new_zeros(self._length(StepSize(self._tokens, most))), _NUM_STAGING_SLOTS
        )
        windowed = (blocks_for(layout.window + self._tokens) + 1) * layout.window_blocks
        self._tables, self._windows = (
            StagingBuffer(sampled.new_zeros(most, width), _NUM_STAGING_SLOTS)
            for width in (blocks_for(max(context, self._tokens)), windowed)
        )
        self._media_width = media_width
        self._media = [hidden.new_zeros(self._tokens, media_width)] if media_width else []
        self.states = hidden.new_zeros(self._tokens, decoder.width)
        self._graphs = Graphs[StepSize]("steps", ops, stream, ops.ranks)
        self._caches: list[Cache] = []

    def allocate(self, blocks: int) -> None:
        # Each token has places of its own in the cache, and padding is one more sequence.
        max_tokens = blocks // (1 + self._layout.window_blocks) * BLOCK_SIZE
        most = min(self._tokens, max_tokens + 2)
        self._decode_sizes = [StepSize(n, n) for n in batch_sizes(min(self._sequences, max_tokens))]
        self._mixed_sizes = [
            StepSize(n, min(n - 1, self._sequences + 1)) for n in _mixed_rows(most)
        ]
        self._dummy_run = DummyRun(self._layout, most, self._decoder.vocabulary, self._media_width)
        self._padding_block = max(blocks, self._dummy_run.num_blocks)
        self._caches = self._decoder.allocate_cache(self._padding_block + 1)
        self._dummy_run.prepare(self._caches)

    def profile(self, memory: GpuMemory) -> int:
        """Check the kernels, and return the bytes that the largest step's activations take.

        This runs on a small KV cache of its own, which it frees.
        """
        self.allocate(blocks_for(self._tokens) * (1 + self._layout.window_blocks))
        self._graphs.check_kernels(self._sizes(), self._forward, self._load_dummy_inputs)
        largest = self._mixed_sizes[-1]
        self._load_dummy_inputs(largest, 0)
        activations = memory.needed_by(partial(self._forward, largest))
        self._caches = []
        return activations

    def capture(self) -> None:
        """Before any request: this writes to the first blocks of the cache."""
        ops = ("attention", "delta", "experts")
        possible = self._decoder.replayable and all(map(self._ops.kernels.can_capture, ops))
        self._graphs.capture(self._sizes(), self._forward, self._load_dummy_inputs, possible)

    def _sizes(self) -> list[StepSize]:
        sizes = sorted(self._decode_sizes + self._mixed_sizes, reverse=True)
        if self._decoder.draft_head:
            sizes += [size._replace(drafting=True) for size in sizes]
        return sizes

    def close(self) -> None:
        self._graphs.clear()

    def run(self, step: HostStep) -> None:
        rows, sequences, outputs = map(len, (step.token_ids, step.block_tables, step.output_rows))
        if sequences < rows == outputs and not self._layout.state_blocks:
            step, sequences = _as_decodes(step), rows
        if rows == sequences and not step.embeddings:
            size = self._decode_sizes[bisect_left(self._decode_sizes, (rows,))]
        else:
            size = self._mixed_sizes[
                bisect_left(self._mixed_sizes, (max(rows, sequences + 2, outputs + 2),))
            ]
        self._load(size, step)
        self._graphs.run(size._replace(drafting=True) if step.drafting else size, self._forward)

    def _length(self, size: StepSize) -> int:
        return _COLUMNS * size.rows + (2 + 2 * self._layout.state_blocks) * size.sequences

    def _split(self, flat: A, size: StepSize) -> tuple[A, A, A, A]:
        """The columns of the rows, and each sequence's output row, window start and states."""
        end, count = _COLUMNS * size.rows, size.sequences
        rest = flat[end : self._length(size)]
        states = rest[2 * count :].reshape(count, 2 * self._layout.state_blocks)
        return flat[:end].reshape(_COLUMNS, -1), rest[:count], rest[count : 2 * count], states

    def _load(self, size: StepSize, step: HostStep) -> None:
        """Padding is at position 0, so it reads no state and sees only itself. It writes to a
        block that nobody reads."""
        rows, sequences = len(step.token_ids), len(step.block_tables)
        flat = self._rows.array(self._length(size))
        flat[:] = 0
        columns, outputs, window_starts, states = self._split(flat, size)
        columns[:3, :rows] = step.token_ids, step.positions, step.last_visible
        columns[3:6, :rows], columns[6], columns[7] = step.rope_positions, sequences, -1
        columns[6:, :rows] = step.sequences, step.media_rows, step.adapters, step.uses_long_rope
        if size.rows == size.sequences:
            columns[6] = np.arange(size.rows)
        outputs[: len(step.output_rows)] = step.output_rows
        window_starts[:sequences] = step.window_starts
        states[:sequences], states[sequences:] = step.state_tables, self._padding_block
        self._rows.send()
        self._send_table(self._tables, size, step.block_tables, 1)
        if self._layout.window:
            self._send_table(self._windows, size, step.window_tables, self._layout.window_blocks)
        first = 0
        for piece in step.embeddings:
            target = self._media[0][first : (first := first + len(piece))]
            self._ops.send(piece if piece.is_cpu else self._stream.borrow(piece), target)

    def _send_table(
        self, staging: StagingBuffer, size: StepSize, table: NDArray[np.int32], parts: int
    ) -> None:
        """Columns further right have old values, but lie past every sequence's last position."""
        sequences, width = table.shape
        padded = staging.array(
            size.sequences, min(1 << width.bit_length(), staging.buffer.shape[1])
        )
        padded[:sequences, :width], padded[sequences:, :parts] = table, self._padding_block
        staging.send()

    def _forward(self, size: StepSize) -> Tensor:
        columns, outputs, window_starts, state_tables = self._split(self._rows.buffer, size)
        ids, positions, last_visible, *_, sequences, media_rows, adapters, uses_long_rope = columns
        ids = torch.where(ids < 0, self._sampled[(-1 - ids).clamp(min=0)].clamp(min=0), ids)
        step = Step(
            token_ids=self._ops.ranks.broadcast(ids),  # only rank 0 has sampled
            positions=positions,
            rope_positions=columns[3:6],
            uses_long_rope=uses_long_rope,
            sequences=sequences,
            last_visible=last_visible,
            block_tables=self._tables.buffer[: size.sequences],
            window_starts=window_starts,
            window_tables=self._windows.buffer[: size.sequences],
            state_tables=state_tables,
            output_rows=outputs[: self._sequences],
            media_rows=media_rows,
            adapters=adapters,
            embeddings=self._media if size.rows > size.sequences else [],
        )
        states = self.states[: size.rows]
        if size.drafting:
            states = self._decoder.draft(step, self._caches, states)
        else:
            states.copy_(self._decoder.forward(step, self._caches))
        outputs = step.output_rows
        return torch.index_select(states, 0, outputs, out=self._hidden[: len(outputs)])

    def _load_dummy_inputs(self, size: StepSize, seed: int) -> None:
        count = max(1, size.sequences // 2) if size.rows > size.sequences else size.rows
        self._stream.record_event().synchronize()  # or dummy runs would run ahead
        self._load(size, self._dummy_run.step(size.rows, count, seed, self._padding_block))

"""Pads a step to one of a few sizes, so that any mix of decodes, prefills and media is a replay.

The scheduler thread, or a follower's main thread, runs this for every step.

A CUDA graph has a fixed number of rows and of sequences, and there are two kinds of size.

A *decode* size has a sequence for each row. Three decodes replay `StepSize(4, 4)`, in which the
fourth row and the fourth sequence are padding.

A *mixed* size has fewer sequences than rows, and all its padding rows form one more sequence. Say
that a step may have 8 output rows. A decodes at position 40, B decodes at position 17, and C
prefills its 5 tokens. Those 7 rows replay `StepSize(32, 9)`:

    row           0   1   2   3   4   5   6   7 ... 31
    token_ids     a   b   c0  c1  c2  c3  c4  0 ...  0
    positions     40  17  0   1   2   3   4   0 ...  0
    sequences     0   1   2   2   2   2   2   3 ...  3

    block_tables  A's, B's, C's, and then six that start with the padding block
    output_rows   0, 1, 6, and then zeros, whose results nobody reads

Padding is at position 0, so it reads no recurrent state and attends only to itself. It writes to
the padding block, which lies past the blocks that the scheduler allocates.

If the model may have LoRA adapters, each size has a second graph, which reads them from their
slots. A step without an adapter replays the first, and so does no work for any.
"""

from bisect import bisect_left
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from engine._models.adapters.graph_slots import SLOTS
from engine._models.adapters.store import AdapterStore
from engine._models.decoder import Decoder
from engine._models.step import HostStep, Step
from engine._ops.device import DeviceOps
from engine._ops.operands import BlockTensors, Cache
from engine._ops.paging import BLOCK_SIZE, blocks_for
from engine._runner.cuda.dummy_run import DummyRun, after_prefix
from engine._runner.cuda.graphs import Graphs, batch_sizes
from engine._runner.cuda.memory import GpuMemory
from engine._runner.cuda.staging_buffer import StagingBuffer
from engine._runner.cuda.streams import CudaStream

Array = TypeVar("Array", Tensor, NDArray[Any])

# The arrays that have a value for each token are sent as one table, in this order.
_TOKEN_IDS = 0
_POSITIONS = 1
_LAST_VISIBLE = 2
_ROPE_POSITIONS = slice(3, 6)
_SEQUENCES = 6
_MEDIA_ROWS = 7
_ADAPTERS = 8
_USES_LONG_ROPE = 9
_PROMPT_LENGTHS = 10
_NUM_TOKEN_FIELDS = 11

_NUM_STAGING_SLOTS = 3  # A step may be written while the two before it are on their way.
# A mixed size has this many more rows than the step has sequences or outputs. Padding is one more
# sequence, and the size must have more rows than sequences.
_MIXED_EXTRA_ROWS = 2


class StepSize(NamedTuple):
    """The shape of one graph. With fewer sequences than rows, it takes prefills and media too."""

    rows: int
    sequences: int
    drafting: bool = False
    with_adapters: bool = False


def _mixed_row_counts(max_rows: int) -> list[int]:
    """Return the rows of the mixed sizes: 32, 64, ..., 256, 320, ..., and lastly `max_rows`.

    From 2,048 rows on, the gap grows by 64 for every 1,024 rows.
    """
    row_counts = []
    num_rows = 32
    while num_rows < max_rows:
        row_counts.append(num_rows)
        min_gap = 32 if num_rows < 256 else 64
        num_rows += max(min_gap, num_rows // 1024 * 64)
    return [*row_counts, max_rows]


def _as_decodes(step: HostStep) -> HostStep:
    """Make each row a sequence, so that a draft token gets the kernels that a decode would get."""
    sequences = step.sequences
    return replace(
        step,
        sequences=np.arange(len(sequences), dtype=np.int32),
        block_tables=step.block_tables[sequences],
        window_starts=step.window_starts[sequences],
        window_tables=step.window_tables[sequences],
        state_tables=step.state_tables[sequences],
    )


class Steps:
    """Runs the decoder on static buffers, and owns its KV cache and its graphs.

    A step reads its pending tokens from `sampled_tokens`, where the sampler has left those of the
    step before. It leaves all its rows in `hidden_states`, and its output rows in `output_states`.
    """

    def __init__(
        self,
        decoder: Decoder,
        ops: DeviceOps,
        stream: CudaStream,
        *,
        sampled_tokens: Tensor,
        output_states: Tensor,
        max_tokens: int,
        max_model_len: int,
        media_width: int,
        adapters: AdapterStore | None = None,
        has_graphs: bool = True,
    ) -> None:
        self._adapters = adapters
        self._has_adapter_slots = False
        if adapters and has_graphs and decoder.replayable:  # Only graphs need the slots.
            self._has_adapter_slots = adapters.allocate_slots()
        self._decoder = decoder
        self._ops = ops
        self._stream = stream
        self._sampled_tokens = sampled_tokens
        self._output_states = output_states
        self._media_width = media_width
        self._max_model_len = max_model_len
        self._layout = decoder.layout
        self._max_outputs = len(output_states)
        self._max_rows = max(max_tokens, self._max_outputs + _MIXED_EXTRA_ROWS)

        def new_staging_buffer(*shape: int) -> StagingBuffer:
            return StagingBuffer(sampled_tokens.new_zeros(shape), _NUM_STAGING_SLOTS)

        max_sequences = self._max_outputs + 1  # Padding is one more sequence.
        max_packed_length = self._packed_length(StepSize(self._max_rows, max_sequences))
        max_blocks = blocks_for(max(max_model_len, self._max_rows))
        max_window_groups = blocks_for(self._layout.window + self._max_rows) + 1
        max_window_blocks = max_window_groups * self._layout.window_blocks
        self._packed_inputs = new_staging_buffer(max_packed_length)
        self._block_tables = new_staging_buffer(max_sequences, max_blocks)
        self._window_tables = new_staging_buffer(max_sequences, max_window_blocks)
        self._media_embeddings: list[Tensor] = []  # It has one buffer if the model takes media.
        if media_width:
            self._media_embeddings.append(output_states.new_zeros(self._max_rows, media_width))
        self.hidden_states = output_states.new_zeros(self._max_rows, decoder.width)
        self._graphs = Graphs[StepSize]("steps", ops, stream, ops.ranks)
        self._kv_caches: list[Cache] = []

    def allocate(self, num_blocks: int) -> None:
        """Allocate a KV cache of that many blocks and the padding block, and choose the sizes."""
        # Each token of a step has its own place in the cache, so a small cache bounds the sizes.
        cache_tokens = num_blocks // (1 + self._layout.window_blocks) * BLOCK_SIZE
        max_decodes = min(self._max_outputs, cache_tokens)
        max_rows = min(self._max_rows, cache_tokens + _MIXED_EXTRA_ROWS)
        self._decode_sizes = [StepSize(rows, sequences=rows) for rows in batch_sizes(max_decodes)]
        self._mixed_sizes = [
            StepSize(rows, sequences=min(rows - 1, self._max_outputs + 1))
            for rows in _mixed_row_counts(max_rows)
        ]
        self._dummy_run = DummyRun(
            self._layout, max_rows, self._decoder.vocabulary, self._media_width
        )
        self._padding_block = max(num_blocks, self._dummy_run.num_blocks)
        self._kv_caches = self._decoder.allocate_cache(self._padding_block + 1)
        self._dummy_run.randomise_states(self._kv_caches)

    def profile(self, memory: GpuMemory) -> int:
        """Check the kernels, and return the bytes that the largest step's activations take.

        This runs on a small KV cache of its own, which it frees.
        """
        self.allocate(blocks_for(self._max_rows) * (1 + self._layout.window_blocks))
        self._graphs.check_kernels(self._all_sizes(), self._forward, self._load_dummy_inputs)
        largest_size = self._mixed_sizes[-1]._replace(with_adapters=self._has_adapter_slots)
        self._load_dummy_inputs(largest_size, seed=0)
        activation_bytes = memory.needed_by(partial(self._forward, largest_size))
        if any(isinstance(cache, BlockTensors) for cache in self._kv_caches):
            # Such a layer computes with torch, whose temporary tensors grow with the context.
            self._load_dummy_inputs(largest_size, seed=0, context_len=self._max_model_len)
            long_context_bytes = memory.needed_by(partial(self._forward, largest_size))
            activation_bytes = max(activation_bytes, long_context_bytes)
        self._kv_caches = []
        return activation_bytes

    def capture(self) -> None:
        """Capture the graphs. Do so before any request, as it writes the cache's first blocks."""
        can_capture = self._decoder.replayable and all(
            self._ops.kernels.can_capture(op) for op in ("attention", "delta", "experts")
        )
        self._graphs.capture(self._all_sizes(), self._forward, self._load_dummy_inputs, can_capture)

    def _all_sizes(self) -> list[StepSize]:
        """Return the decoder's sizes from the largest down, and then the MTP head's."""
        plain_sizes = self._decode_sizes + self._mixed_sizes
        sizes = list(plain_sizes)
        if self._has_adapter_slots:
            sizes += [size._replace(with_adapters=True) for size in plain_sizes]
        sizes.sort(reverse=True)
        if self._decoder.draft_head:
            sizes += [size._replace(drafting=True) for size in sorted(plain_sizes, reverse=True)]
        return sizes

    def close(self) -> None:
        """Destroy the graphs."""
        self._graphs.clear()

    def run(self, step: HostStep) -> None:
        """Pad the step to the smallest size that holds it, and launch it without waiting."""
        num_rows = len(step.token_ids)
        num_sequences = len(step.block_tables)
        num_outputs = len(step.output_rows)
        only_verifies_drafts = num_sequences < num_rows and num_outputs == num_rows
        # The rows of a recurrent model must stay in one sequence, which carries their state.
        if only_verifies_drafts and not self._layout.state_blocks:
            step = _as_decodes(step)
            num_sequences = num_rows

        if num_rows == num_sequences and not step.embeddings:
            sizes = self._decode_sizes
            min_rows = num_rows
        else:
            sizes = self._mixed_sizes
            min_rows = max(num_rows, max(num_sequences, num_outputs) + _MIXED_EXTRA_ROWS)
        size = sizes[bisect_left(sizes, (min_rows,))]  # Sizes are tuples that start with `rows`.
        self._load(size, step)
        if step.drafting:
            size = size._replace(drafting=True)
        elif self._adapters:
            adapter_numbers = self._adapters.numbers_in(step.adapters)
            if adapter_numbers and not self._adapters.place_in_slots(adapter_numbers):
                self._forward(size, adapter_numbers)
                return
            size = size._replace(with_adapters=bool(adapter_numbers))
        self._graphs.run(size, self._forward)

    def _packed_length(self, size: StepSize) -> int:
        """Return how many values of `_packed_inputs` a step of that size uses."""
        # A sequence has an output row, a window start, and state blocks to write and to read.
        values_per_sequence = 2 + 2 * self._layout.state_blocks
        return _NUM_TOKEN_FIELDS * size.rows + values_per_sequence * size.sequences

    def _unpack(self, packed: Array, size: StepSize) -> tuple[Array, Array, Array, Array]:
        """Return views of the token fields, output rows, window starts and state tables.

        They lie one after another, so that a single copy sends them all.
        """
        num_sequences = size.sequences
        num_token_values = _NUM_TOKEN_FIELDS * size.rows
        sequence_values = packed[num_token_values : self._packed_length(size)]
        state_width = 2 * self._layout.state_blocks
        state_tables = sequence_values[2 * num_sequences :].reshape(num_sequences, state_width)
        token_fields = packed[:num_token_values].reshape(_NUM_TOKEN_FIELDS, -1)
        output_rows = sequence_values[:num_sequences]
        window_starts = sequence_values[num_sequences : 2 * num_sequences]
        return token_fields, output_rows, window_starts, state_tables

    def _load(self, size: StepSize, step: HostStep) -> None:
        """Pad the step to that size, and queue its copies to the static buffers."""
        self._send_packed_inputs(size, step)
        self._send_table(self._block_tables, size, step.block_tables, padding_width=1)
        if self._layout.window:
            self._send_table(
                self._window_tables, size, step.window_tables, self._layout.window_blocks
            )
        start = 0
        for embeddings in step.embeddings:
            end = start + len(embeddings)
            target = self._media_embeddings[0][start:end]
            if not embeddings.is_cpu:
                self._stream.borrow(embeddings)  # The encoder's stream owns their memory.
            self._ops.send(embeddings, target)
            start = end

    def _send_packed_inputs(self, size: StepSize, step: HostStep) -> None:
        num_rows = len(step.token_ids)
        num_sequences = len(step.block_tables)
        packed = self._packed_inputs.next_slot(self._packed_length(size))
        packed[:] = 0
        token_fields, output_rows, window_starts, state_tables = self._unpack(packed, size)

        token_fields[_TOKEN_IDS, :num_rows] = step.token_ids
        token_fields[_POSITIONS, :num_rows] = step.positions
        token_fields[_LAST_VISIBLE, :num_rows] = step.last_visible
        token_fields[_PROMPT_LENGTHS, :num_rows] = step.prompt_lengths
        token_fields[_ROPE_POSITIONS, :num_rows] = step.rope_positions
        token_fields[_ADAPTERS, :num_rows] = step.adapters
        token_fields[_USES_LONG_ROPE, :num_rows] = step.uses_long_rope
        token_fields[_MEDIA_ROWS, :num_rows] = step.media_rows
        token_fields[_MEDIA_ROWS, num_rows:] = -1
        if size.rows == size.sequences:
            token_fields[_SEQUENCES] = np.arange(size.rows)
        else:
            token_fields[_SEQUENCES, :num_rows] = step.sequences
            token_fields[_SEQUENCES, num_rows:] = num_sequences

        output_rows[: len(step.output_rows)] = step.output_rows
        window_starts[:num_sequences] = step.window_starts
        state_tables[:num_sequences] = step.state_tables
        state_tables[num_sequences:] = self._padding_block
        self._packed_inputs.send()
        self._host_rows = (token_fields[_SEQUENCES], token_fields[_POSITIONS])

    def _send_table(
        self, staging: StagingBuffer, size: StepSize, table: NDArray[np.int32], padding_width: int
    ) -> None:
        """Send a block table, in which a padding sequence has `padding_width` padding blocks.

        Columns further right keep old values, but lie past every sequence's last position.
        """
        num_sequences, width = table.shape
        # The width is raised to a power of two, as the staging buffer keeps views for each shape.
        padded_width = min(1 << width.bit_length(), staging.buffer.shape[1])
        padded = staging.next_slot(size.sequences, padded_width)
        padded[:num_sequences, :width] = table
        padded[num_sequences:, :padding_width] = self._padding_block
        staging.send()

    def _forward(self, size: StepSize, adapter_numbers: tuple[int, ...] = ()) -> Tensor:
        """Run the decoder on the static buffers. This is the work that a graph captures.

        An eager run may name adapters that are not in the slots.
        """
        if self._adapters:
            self._adapters.select_for_step((SLOTS,) if size.with_adapters else adapter_numbers)
        token_fields, output_rows, window_starts, state_tables = self._unpack(
            self._packed_inputs.buffer, size
        )
        fields = token_fields.unbind()
        token_ids = self._resolve_pending_tokens(fields[_TOKEN_IDS])
        is_mixed = size.rows > size.sequences
        step = Step(
            token_ids=self._ops.ranks.broadcast(token_ids),  # Only rank 0 has sampled.
            positions=fields[_POSITIONS],
            rope_positions=token_fields[_ROPE_POSITIONS],
            uses_long_rope=fields[_USES_LONG_ROPE],
            sequences=fields[_SEQUENCES],
            last_visible=fields[_LAST_VISIBLE],
            prompt_lengths=fields[_PROMPT_LENGTHS],
            block_tables=self._block_tables.buffer[: size.sequences],
            window_starts=window_starts,
            window_tables=self._window_tables.buffer[: size.sequences],
            state_tables=state_tables,
            output_rows=output_rows[: self._max_outputs],
            media_rows=fields[_MEDIA_ROWS],
            adapters=fields[_ADAPTERS],
            embeddings=self._media_embeddings if is_mixed else [],
            host_rows=self._host_rows,
        )
        hidden_states = self.hidden_states[: size.rows]
        if size.drafting:
            hidden_states = self._decoder.draft(step, self._kv_caches, hidden_states)
        else:
            hidden_states.copy_(self._decoder.forward(step, self._kv_caches))
        output_states = self._output_states[: len(step.output_rows)]
        return torch.index_select(hidden_states, 0, step.output_rows, out=output_states)

    def _resolve_pending_tokens(self, token_ids: Tensor) -> Tensor:
        """Replace each `pending_token_id` with the token that the step before sampled for it."""
        is_pending = token_ids < 0
        sampled_rows = (-1 - token_ids).clamp(min=0)
        sampled_tokens = self._sampled_tokens[sampled_rows].clamp(min=0)  # A failed row has -1.
        return torch.where(is_pending, sampled_tokens, token_ids)

    def _load_dummy_inputs(self, size: StepSize, seed: int, context_len: int = 0) -> None:
        num_sequences = size.rows
        if size.rows > size.sequences:
            num_sequences = max(1, size.sequences // 2)
        # Without this wait, dummy runs would get ahead of the device and reuse a staging slot.
        self._stream.record_event().synchronize()
        step = self._dummy_run.step(size.rows, num_sequences, seed, self._padding_block)
        if context_len > size.rows:
            step = after_prefix(step, num_blocks=(context_len - size.rows) // BLOCK_SIZE)
        self._load(size, step)

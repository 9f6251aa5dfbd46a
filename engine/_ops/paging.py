"""The layout of the paged cache, whose equal blocks hold keys and values, windows and states.

The scheduler uses this too, so importing it does not import torch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

BLOCK_SIZE = 16  # A block holds this many tokens. The kernels are built for this size.
_FP32_BYTES = 4
_CELL_ALIGNMENT = 16  # A cell is padded to a multiple of this many values.


def blocks_for(tokens: int) -> int:
    """Return the number of blocks that this many tokens take."""
    return -(-tokens // BLOCK_SIZE)


class KVSpec(NamedTuple):
    """An attention layer caches keys and values for every token, or for the last `window`.

    With a `reference_window`, it caches those of the prompt and of that many last tokens. Its
    blocks are then laid out as those of full attention, and every layer of the model must have it.
    """

    heads: int
    head_dim: int
    window: int = 0
    reference_window: int = 0

    @property
    def block_values(self) -> int:
        """Return the number of values in the keys and values of one block of tokens."""
        return 2 * self.heads * BLOCK_SIZE * self.head_dim


class BlockTensorsSpec(NamedTuple):
    """A layer caches tensors of these shapes for each block of tokens, as full attention does."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def window(self) -> int:
        """Return 0, as the layer keeps all of its blocks."""
        return 0

    @property
    def block_values(self) -> int:
        """Return the number of values in one block, padded so that the next layer is aligned."""
        return _divide_up(sum(map(math.prod, self.shapes)), _CELL_ALIGNMENT) * _CELL_ALIGNMENT


class StateSpec(NamedTuple):
    """A recurrent layer caches a cell of this many fp32 values for each sequence and head."""

    heads: int
    values: int


# This says what a layer caches. A number says that it reads the cache of that earlier layer.
CacheSpec = KVSpec | BlockTensorsSpec | StateSpec | int


class KVCacheLayout(NamedTuple):
    """How the layers share the blocks of the cache.

    One block holds 16 tokens of all the full-attention layers. The sliding-window layers take
    `window_blocks` for those 16 tokens. The recurrent layers take `state_blocks` for a sequence.
    """

    block_bytes: int
    window: int = 0
    window_blocks: int = 0
    state_blocks: int = 0
    cell_values: int = 0
    # Each layer starts at this byte, or if recurrent at this cell, of the blocks of its kind.
    offsets: tuple[int, ...] = ()
    reference_window: int = 0  # See `KVSpec`.

    def blocks_needed(self, tokens: int, step_tokens: int) -> int:
        """Return the most blocks that one sequence of this length holds at once."""
        full_blocks = blocks_for(tokens)
        window_groups = min(full_blocks, blocks_for(self.window + step_tokens) + 1)
        # A sequence that resumes reads one state and writes another.
        return full_blocks + window_groups * self.window_blocks + 2 * self.state_blocks


def lay_out(specs: Sequence[CacheSpec], itemsize: int) -> KVCacheLayout:
    """Choose the size of a block, and each layer's place in the blocks.

    For example, take two full-attention layers and five sliding-window layers, each with 8 KiB for
    16 tokens. A block is then 16 KiB, and the full layers start at 0 and 8 KiB. The windowed layers
    start at 0, 8, 16, 24 and 32 KiB of three further blocks, so `window_blocks` is 3.
    """
    kv_specs = [spec for spec in specs if isinstance(spec, KVSpec | BlockTensorsSpec)]
    largest_state = max((spec.values for spec in specs if isinstance(spec, StateSpec)), default=0)
    cell_values = _divide_up(largest_state, _CELL_ALIGNMENT) * _CELL_ALIGNMENT
    cell_bytes = cell_values * _FP32_BYTES
    # A block must fit all full-attention layers together, any one layer, and a cell.
    full_values = sum(spec.block_values for spec in kv_specs if not spec.window)
    largest_layer = max((spec.block_values for spec in kv_specs), default=0)
    block_bytes = max(cell_bytes, full_values * itemsize, largest_layer * itemsize)

    offsets: list[int] = []
    full_bytes = 0
    window_bytes = 0
    num_cells = 0
    for spec in specs:
        if isinstance(spec, int):
            offsets.append(offsets[spec])
        elif isinstance(spec, StateSpec):
            offsets.append(num_cells)
            num_cells += spec.heads
        elif spec.window:
            layer_bytes = spec.block_values * itemsize
            if window_bytes % block_bytes + layer_bytes > block_bytes:
                window_bytes += -window_bytes % block_bytes  # A layer never straddles two blocks.
            offsets.append(window_bytes)
            window_bytes += layer_bytes
        else:
            offsets.append(full_bytes)
            full_bytes += spec.block_values * itemsize

    reference_windows = {spec.reference_window for spec in specs if isinstance(spec, KVSpec)}
    assert len(reference_windows) <= 1
    return KVCacheLayout(
        block_bytes=block_bytes,
        window=max((spec.window for spec in kv_specs), default=0),
        window_blocks=_divide_up(window_bytes, block_bytes),
        state_blocks=_divide_up(num_cells, block_bytes // cell_bytes) if num_cells else 0,
        cell_values=cell_values,
        offsets=tuple(offsets),
        reference_window=max(reference_windows, default=0),
    )


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)

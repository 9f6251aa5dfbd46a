"""The shape of the paged cache: blocks of one size, which hold keys, windows and states alike."""

from collections.abc import Sequence
from typing import NamedTuple

BLOCK_SIZE = 16  # tokens in a block; the kernels are built for this size


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class KVSpec(NamedTuple):
    """A key and a value of these heads: for every token, or for the last `window`."""

    heads: int
    head_dim: int
    window: int = 0

    @property
    def block_values(self) -> int:
        return 2 * self.heads * BLOCK_SIZE * self.head_dim


class StateSpec(NamedTuple):
    """For each sequence and head, a cell of this many fp32 values."""

    heads: int
    values: int


# What a layer caches. A number says that it reads the keys and values of that earlier layer.
CacheSpec = KVSpec | StateSpec | int


class KVCacheLayout(NamedTuple):
    """A block holds 16 tokens of all the layers that keep every token. The windowed layers take
    several blocks for those 16 tokens, and the recurrent ones several for a sequence's state."""

    block_bytes: int
    window: int = 0
    window_blocks: int = 0
    state_blocks: int = 0
    cell_values: int = 0
    # For each layer, from the start of the first of those blocks: its bytes, or its first cell.
    offsets: tuple[int, ...] = ()

    def blocks_needed(self, tokens: int, step_tokens: int) -> int:
        """By one sequence, at the most. Resuming reads one state and writes another."""
        windowed = min(blocks_for(tokens), blocks_for(self.window + step_tokens) + 1)
        return blocks_for(tokens) + windowed * self.window_blocks + 2 * self.state_blocks


def lay_out(specs: Sequence[CacheSpec], itemsize: int) -> KVCacheLayout:
    keyed = [spec for spec in specs if isinstance(spec, KVSpec)]
    cell = max((-(-s.values // 16) * 16 for s in specs if isinstance(s, StateSpec)), default=0)
    whole = sum(spec.block_values for spec in keyed if not spec.window)
    size = max(4 * cell, whole * itemsize, *(spec.block_values * itemsize for spec in keyed))
    offsets: list[int] = []
    full = windowed = cells = 0
    for spec in specs:
        if isinstance(spec, int):
            offsets.append(offsets[spec])
        elif isinstance(spec, StateSpec):
            offsets.append(cells)
            cells += spec.heads
        elif spec.window:
            if windowed % size + spec.block_values * itemsize > size:
                windowed += -windowed % size
            offsets.append(windowed)
            windowed += spec.block_values * itemsize
        else:
            offsets.append(full)
            full += spec.block_values * itemsize
    window = max((spec.window for spec in keyed), default=0)
    state_blocks = -(-cells // (size // (4 * cell))) if cells else 0
    return KVCacheLayout(size, window, -(-windowed // size), state_blocks, cell, tuple(offsets))

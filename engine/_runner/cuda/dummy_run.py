"""Steps that no request asked for, on which kernels are checked and graphs recorded."""

import numpy as np
import torch

from engine._models.step import HostStep, Step
from engine._ops.operands import Cache, StateCache
from engine._ops.paging import KVCacheLayout, blocks_for

_STATES = 3  # one that is only read, and two that are written


class DummyRun:
    """One text in the first `num_blocks` of a cache, whose first tokens pass for decodes, and the
    rest for a prefill with media. It reads no key that it has not written, and gives the same
    result however often it runs."""

    def __init__(self, layout: KVCacheLayout, rows: int, vocabulary: int, media_width: int) -> None:
        self._layout, self._vocabulary, self._media_width = layout, vocabulary, media_width
        self._first_window = _STATES * layout.state_blocks + blocks_for(rows)
        self.num_blocks = self._first_window + blocks_for(rows) * layout.window_blocks

    def prepare(self, caches: list[Cache]) -> None:
        if cache := next((each for each in caches if isinstance(each, StateCache)), None):
            cells = cache.cells[: cache.blocks]  # of all the layers
            cells.normal_(0, 0.1, generator=torch.Generator(cells.device))

    def step(self, count: int, sequences: int, seed: int, padding_block: int) -> HostStep:
        """Of `count` rows. With as many sequences, it has neither prefill nor media."""
        layout, random = self._layout, np.random.default_rng(seed)
        rows, blocks = np.arange(count, dtype=np.int32), blocks_for(count)

        def table(first: int, width: int) -> np.typing.NDArray[np.int32]:
            return np.tile(np.arange(first, first + width, dtype=np.int32), (sequences, 1))

        # A state for each sequence could be more than the cache has, so most are thrown away.
        size = layout.state_blocks
        written = np.full((sequences, size), padding_block, np.int32)
        written[0], written[-1] = table(size, size)[0], table(2 * size, size)[0]
        media = count > sequences and self._media_width
        noise = [torch.from_numpy(random.normal(0, 0.1, (1, media)))] if media else []
        return Step(
            token_ids=random.integers(self._vocabulary, size=count, dtype=np.int32),
            positions=rows,
            rope_positions=np.tile(rows, (3, 1)),
            uses_long_rope=rows * 0,
            sequences=rows.clip(max=sequences - 1),
            last_visible=np.where(rows < sequences, rows, (rows | 7).clip(max=count - 1)),
            block_tables=table(_STATES * size, blocks),
            window_starts=rows[:sequences] * 0,
            window_tables=table(self._first_window, blocks * layout.window_blocks),
            state_tables=np.hstack([written, table(0, size)]),
            output_rows=np.append(rows[: sequences - 1], rows[-1]),
            media_rows=np.where(rows % 2, 0, -1),
            adapters=rows % 2,
            embeddings=noise,
        )

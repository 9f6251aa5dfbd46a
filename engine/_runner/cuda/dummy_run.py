"""Builds the dummy steps on which kernels are checked, memory is measured and graphs are captured.

The scheduler thread runs this at start-up, as does each follower.
"""

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from engine._models.step import HostStep, Step
from engine._ops.operands import Cache, StateCache
from engine._ops.paging import BLOCK_SIZE, KVCacheLayout, blocks_for

_NUM_STATES = 3  # The first recurrent state is only read, and the other two are written.
_NUM_PROMPT_TOKENS = 5  # The rest is a reply, so a reference window has tokens to hide.


class DummyRun:
    """Builds steps over one text, whose first tokens pass for decodes and the rest for a prefill.

    A step reads no KV that it has not written, so it gives the same result however often it runs.
    It uses the first `num_blocks` of the cache: the recurrent states come first, then the blocks of
    full attention, and then those of the sliding windows.
    """

    def __init__(
        self, layout: KVCacheLayout, max_rows: int, vocab_size: int, media_width: int
    ) -> None:
        self._layout = layout
        self._vocab_size = vocab_size
        self._media_width = media_width
        self._first_kv_block = _NUM_STATES * layout.state_blocks
        self._first_window_block = self._first_kv_block + blocks_for(max_rows)
        self.num_blocks = self._first_window_block + blocks_for(max_rows) * layout.window_blocks

    def randomise_states(self, caches: list[Cache]) -> None:
        """Fill the recurrent state that the steps read with noise, if the model has one."""
        for cache in caches:
            if isinstance(cache, StateCache):
                cells = cache.cells[: cache.blocks]  # These are the cells of all the layers.
                cells.normal_(0, 0.1, generator=torch.Generator(cells.device))
                return

    def step(self, num_rows: int, num_sequences: int, seed: int, padding_block: int) -> HostStep:
        """Return a step in which each sequence has one row, and the last also has all the rest.

        With as many sequences as rows, the step has neither a prefill nor media.
        """
        random = np.random.default_rng(seed)
        rows = np.arange(num_rows, dtype=np.int32)
        num_blocks = blocks_for(num_rows)
        num_window_blocks = num_blocks * self._layout.window_blocks
        embeddings = []
        if num_rows > num_sequences and self._media_width:
            embeddings.append(torch.from_numpy(random.normal(0, 0.1, (1, self._media_width))))
        # The prefill attends bidirectionally, within spans of eight tokens.
        span_ends = (rows | 7).clip(max=num_rows - 1)
        return Step(
            token_ids=random.integers(self._vocab_size, size=num_rows, dtype=np.int32),
            positions=rows,
            rope_positions=np.tile(rows, (3, 1)),
            uses_long_rope=np.zeros_like(rows),
            sequences=rows.clip(max=num_sequences - 1),
            last_visible=np.where(rows < num_sequences, rows, span_ends),
            prompt_lengths=np.full_like(rows, _NUM_PROMPT_TOKENS),
            block_tables=_shared_table(self._first_kv_block, num_blocks, num_sequences),
            window_starts=np.zeros_like(rows[:num_sequences]),
            window_tables=_shared_table(self._first_window_block, num_window_blocks, num_sequences),
            state_tables=self._state_tables(num_sequences, padding_block),
            output_rows=np.append(rows[: num_sequences - 1], rows[-1]),
            media_rows=np.where(rows % 2 == 1, 0, -1),
            adapters=rows % 2,
            embeddings=embeddings,
        )

    def _state_tables(self, num_sequences: int, padding_block: int) -> NDArray[np.int32]:
        """Return tables in which only the first and the last sequence keep their new states.

        A state for each sequence could take more blocks than the cache has.
        """
        state_blocks = self._layout.state_blocks
        written = np.full((num_sequences, state_blocks), padding_block, np.int32)
        written[0] = np.arange(state_blocks, 2 * state_blocks)
        written[-1] = np.arange(2 * state_blocks, 3 * state_blocks)
        read = _shared_table(0, state_blocks, num_sequences)
        return np.hstack([written, read])


def after_prefix(step: HostStep, num_blocks: int) -> HostStep:
    """Return a dummy step with that many blocks of context before it.

    Each of them is the step's own first block, so the cache need not be larger.
    """
    num_tokens = num_blocks * BLOCK_SIZE
    prefix_tables = step.block_tables[:, :1].repeat(num_blocks, axis=1)
    return replace(
        step,
        positions=step.positions + num_tokens,
        last_visible=step.last_visible + num_tokens,
        block_tables=np.hstack([prefix_tables, step.block_tables]),
        window_starts=step.window_starts + num_tokens,
    )


def _shared_table(first_block: int, num_blocks: int, num_sequences: int) -> NDArray[np.int32]:
    """Return a block table in which every sequence has the same consecutive blocks."""
    block_ids = np.arange(first_block, first_block + num_blocks, dtype=np.int32)
    return np.tile(block_ids, (num_sequences, 1))

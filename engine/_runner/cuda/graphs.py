"""Replays decode steps as CUDA graphs: one for each of a few batch sizes, on static buffers."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine._api.errors import summarise
from engine._scheduler.block_pool import blocks_for

Step = Callable[[], Tensor]
Array = NDArray[np.int32]


def graph_sizes(most: int) -> list[int]:
    most = min(most, 256)
    return [size for size in (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16)) if size < most] + [
        most
    ]


def capture_graph(device: torch.device) -> Callable[[Step], Step]:
    """How to turn a step into its replay. The graphs share one pool of memory."""
    if device.type != "cuda":
        return lambda step: step
    pool = torch.cuda.graph_pool_handle()

    def capture(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


class Graphs:
    """`forward` takes the rows and tables of `Decoder.forward`, and gives every row's logits."""

    def __init__(
        self,
        forward: Callable[[Tensor, Tensor], Tensor],
        sizes: list[int],
        width: int,
        padding_block: int,
        device: torch.device,
    ) -> None:
        self._forward = forward
        self._sizes = sizes
        self._padding_block = padding_block
        most = max(sizes, default=0)
        self._rows = torch.zeros(6, most, dtype=torch.int32, device=device)
        self._tables = torch.zeros(most, width, dtype=torch.int32, device=device)
        self._replays: dict[int, Step] = {}

    def capture(self, record: Callable[[Step], Step], vocabulary: int) -> None:
        """Before any request: this writes to the first blocks of the cache."""
        try:
            for size in reversed(self._sizes):  # the largest first, so that the rest fit its pool
                step = partial(self._forward, self._rows[:, :size], self._tables[:size])
                self._load(*self._trial(size, vocabulary, seed=0))
                step()  # compiles and allocates, which a capture may not
                self._replays[size] = record(step)
                trial = self._trial(size, vocabulary, seed=1)
                replayed = self.replay(*trial).float().clone()
                eager = self._forward(*trial).float()
                if not (replayed - eager).norm() <= 0.01 * eager.norm():
                    raise ArithmeticError(f"the graph for {size} streams differs from eager")
        except Exception as error:
            self._rows.sum().item()  # raises if the device itself has failed
            self._sizes, self._replays = [], {}
            logging.getLogger("foveal").warning(
                "CUDA graphs are off, so steps are slower: %s", summarise(error)
            )

    def _trial(self, size: int, vocabulary: int, seed: int) -> tuple[Tensor, Tensor]:
        """One sequence of random tokens, which reads only what it has written."""
        rows, tables = np.zeros((6, size), np.int32), np.zeros((size, blocks_for(size)), np.int32)
        rows[0] = np.random.default_rng(seed).integers(vocabulary, size=size)
        rows[[1, 3, 4, 5]] = np.arange(size)
        tables[0] = np.arange(tables.shape[1])
        device = self._rows.device
        return torch.tensor(rows, device=device), torch.tensor(tables, device=device)

    def holds(self, count: int) -> bool:
        return count <= max(self._replays, default=0)

    def pad(self, rows: Array, tables: Array) -> tuple[Array, Array]:
        """Up to the next graph's size, with sequences of one token in a block that nobody reads."""
        count = len(tables)
        size = self._sizes[bisect_left(self._sizes, count)]
        padded = np.zeros((6, size), np.int32)
        padded[:, :count], padded[2] = rows, np.arange(size)
        filler = np.full((size - count, tables.shape[1]), self._padding_block, np.int32)
        return padded, np.concatenate([tables, filler])

    def _load(self, rows: Tensor, tables: Tensor) -> None:
        # Columns further right keep old values, but lie past every sequence's last position.
        self._rows[:, : rows.shape[1]] = rows
        self._tables[: len(tables), : tables.shape[1]] = tables

    def replay(self, rows: Tensor, tables: Tensor) -> Tensor:
        """The logits, valid until the next replay."""
        self._load(rows, tables)
        return self._replays[len(tables)]()

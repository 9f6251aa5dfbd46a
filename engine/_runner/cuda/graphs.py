"""Replays decode steps as CUDA graphs: one for each of a few batch sizes, on static buffers."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import ArrayLike
from torch import Tensor

from engine._api.errors import summarise
from engine._models.step import HostStep, Step
from engine._ops.paging import blocks_for

Work = Callable[[], Tensor]


def graph_sizes(most: int) -> list[int]:
    most = min(most, 256)
    usual = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16))
    return [*(size for size in usual if size < most), most]


def dummy_step(token_ids: ArrayLike, sequences: int) -> HostStep:
    """One sequence in the first blocks of the cache, which reads only what it has written."""
    ids = np.array(token_ids, np.int32)
    rows = np.arange(len(ids), dtype=np.int32)
    tables = np.tile(rows[: blocks_for(len(ids))], (sequences, 1))
    # With as many outputs as sequences, as a real step has.
    return Step(ids, rows, np.tile(rows, (3, 1)), rows * 0, tables, rows[-sequences:], rows[:0])


def capture_graph(device: torch.device) -> Callable[[Work], Work]:
    """How to turn a step into its replay. The graphs share one pool of memory."""
    if device.type != "cuda":
        return lambda step: step
    pool = torch.cuda.graph_pool_handle()

    def capture(step: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


class Graphs:
    """`forward` gives a step's logits. All graphs read `tables`, which fits the largest."""

    def __init__(
        self,
        forward: Callable[[Step[Tensor]], Tensor],
        send: Callable[[HostStep], Step[Tensor]],
        tables: Tensor,
        sizes: list[int],
        padding_block: int,
    ) -> None:
        self._forward, self._send, self._tables = forward, send, tables
        self._sizes, self._padding_block = sizes, padding_block
        self._graphs: dict[int, tuple[Step[Tensor], Work]] = {}

    def capture(self, record: Callable[[Work], Work], vocabulary: int) -> None:
        """Before any request: this writes to the first blocks of the cache."""
        random = np.random.default_rng(0)
        try:
            for size in reversed(self._sizes):  # the largest first, so that the rest fit its pool
                ids = random.integers(vocabulary, size=(2, size))
                first, second = (self._send(dummy_step(each, size)) for each in ids)
                buffers = replace(first, block_tables=self._tables[:size])
                _load(buffers, first)
                self._forward(buffers)  # compiles and allocates, which a capture may not
                graph = record(partial(self._forward, buffers))
                _load(buffers, second)
                replayed, eager = graph().float().clone(), self._forward(second).float()
                if not (replayed - eager).norm() <= 0.01 * eager.norm():
                    raise ArithmeticError(f"the graph for {size} streams differs from eager")
                self._graphs[size] = buffers, graph
        except Exception as error:
            self._tables.sum().item()  # raises if the device itself has failed
            self._graphs = {}
            logging.getLogger("foveal").warning(
                "CUDA graphs are off, so steps are slower: %s", summarise(error)
            )

    def holds(self, step: HostStep) -> bool:
        """Whether it is a decode step, and there is a graph that large."""
        count = len(step.token_ids)
        decodes = count == len(step.output_rows) == len(step.block_tables) and not step.embeddings
        return decodes and count <= max(self._graphs, default=0)

    def replay(self, step: HostStep) -> Tensor:
        """The logits, valid until the next replay."""
        count = len(step.token_ids)
        size = self._sizes[bisect_left(self._sizes, count)]
        buffers, graph = self._graphs[size]
        _load(buffers, self._send(self._pad(step, size - count)))
        return graph()[:count]

    def _pad(self, step: HostStep, extra: int) -> HostStep:
        """With sequences of one token, in a block that nobody reads."""
        zeros, tables = np.zeros((3, extra), np.int32), step.block_tables
        filler = np.full((extra, tables.shape[1]), self._padding_block, np.int32)
        return replace(
            step,
            token_ids=np.concatenate([step.token_ids, zeros[0]]),
            positions=np.concatenate([step.positions, zeros[0]]),
            rope_positions=np.concatenate([step.rope_positions, zeros], axis=1),
            sequences=np.arange(len(tables) + extra, dtype=np.int32),
            block_tables=np.concatenate([tables, filler]),
        )


def _load(buffers: Step[Tensor], step: Step[Tensor]) -> None:
    buffers.token_ids.copy_(step.token_ids)
    buffers.positions.copy_(step.positions)
    buffers.rope_positions.copy_(step.rope_positions)
    buffers.sequences.copy_(step.sequences)
    # Columns further right keep old values, but lie past every sequence's last position.
    buffers.block_tables[:, : step.block_tables.shape[1]] = step.block_tables

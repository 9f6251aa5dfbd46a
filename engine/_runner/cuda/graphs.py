"""Captures work on static buffers as a CUDA graph for each of a few sizes, and replays it.

Steps, sampling and the towers each have a set of graphs. The scheduler thread, or a follower's main
thread, captures them at start-up and replays them afterwards.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from engine._api.errors import StartupError, summarise
from engine._ops.cuda.trial import relative_error
from engine._ops.device import DeviceOps
from engine._ops.ranks import Ranks
from engine._runner.cuda.streams import CudaStream, Work

Size = TypeVar("Size", bound=Hashable)

_TOLERANCE = 0.01  # A replay may differ from an eager run by this share of the norm.
_CAPTURE_SEED = 0
_COMPARISON_SEED = 1  # Other inputs than the captured ones reveal a stale graph.


def batch_sizes(max_size: int) -> list[int]:
    """Return the ascending batch sizes that get a graph. For 20, they are 1, 2, 4, 8, 16 and 20."""
    usual_sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_size, 64)]
    smaller_sizes = [size for size in usual_sizes if size < max_size]
    return [*smaller_sizes, max_size]


class Graphs(Generic[Size]):
    """The CUDA graphs of one kind of work. A size without one runs eagerly, on the same buffers.

    `work` computes one size, and `load_dummy_inputs` fills the buffers for a size from a seed. If
    the work sums over `ranks`, all of them make the same calls here in the same order.
    """

    def __init__(
        self, name: str, ops: DeviceOps, stream: CudaStream, ranks: Ranks | None = None
    ) -> None:
        self._name = name
        self._ops = ops
        self._stream = stream
        self._ranks = ranks or Ranks()
        self._replays: dict[Size, Work] = {}

    def check_kernels(
        self,
        sizes: Sequence[Size],
        work: Callable[[Size], Tensor],
        load_dummy_inputs: Callable[[Size, int], None],
    ) -> None:
        """Compile the kernels of each size, and compare them with torch's ops.

        That takes more memory than the work does, so it comes before the KV cache is allocated.
        """
        with self._ops.kernels.checking():
            for size in sizes:
                load_dummy_inputs(size, _CAPTURE_SEED)
                work(size)
        torch.cuda.empty_cache()

    def capture(
        self,
        sizes: Sequence[Size],
        work: Callable[[Size], Tensor],
        load_dummy_inputs: Callable[[Size, int], None],
        can_capture: bool = True,
    ) -> None:
        """Capture a graph of each size, and compare its replay with an eager run.

        If `can_capture` is false on any rank, no rank captures anything.

        Put the largest size first, so that the others fit in its pool. All eager runs come before
        the first capture, which frees their memory, so the two never need memory side by side.

        A failure stops the start-up. When torch destroys a graph, it frees the cuBLAS workspace
        that the other graphs of its stream go on using, so it is not safe to serve without one.
        """
        if not self._ranks.all_min(int(can_capture)):
            return
        eager_outputs = {}
        for size in sizes:
            load_dummy_inputs(size, _COMPARISON_SEED)
            eager_outputs[size] = work(size).to("cpu", copy=True)
        try:
            record = self._stream.recorder()
            for size in sizes:
                load_dummy_inputs(size, _CAPTURE_SEED)
                self._replays[size] = record(partial(work, size))
                load_dummy_inputs(size, _COMPARISON_SEED)
                self._check_replay(size, eager_outputs.pop(size))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise StartupError(
                f"enforce_eager: the CUDA graphs of {self._name} cannot be captured "
                f"({summarise(error)}); set enforce_eager to serve without graphs, more slowly"
            ) from error

    def _check_replay(self, size: Size, eager_output: Tensor) -> None:
        """Replay a graph, and raise on every rank if its output is wrong on any of them."""
        replayed_output = self._replays[size]().cpu()
        difference = relative_error(replayed_output.float(), eager_output.float())
        agrees = bool(difference <= _TOLERANCE)
        if not self._ranks.all_min(int(agrees)):
            raise ArithmeticError(f"the graph of size {size} differs from an eager run")

    def __contains__(self, size: Size) -> bool:
        return size in self._replays

    def run(self, size: Size, work: Callable[[Size], Tensor]) -> Tensor:
        """Replay the size's graph, or else run `work`. The output is valid until the next run."""
        if size in self._replays:
            return self._replays[size]()
        return work(size)

    def clear(self) -> None:
        """Destroy all the graphs."""
        self._replays = {}

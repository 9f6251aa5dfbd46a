"""Work on static buffers, in a few sizes, each replayed as a CUDA graph. The scheduler thread."""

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

K = TypeVar("K", bound=Hashable)

_TOLERANCE = 0.01  # of the norm, between a replay and an eager run
_CAPTURE_SEED = 0
_COMPARISON_SEED = 1  # other inputs than were captured, so that a stale graph is found


def batch_sizes(most: int) -> list[int]:
    usual = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most, 64))
    return [*(size for size in usual if size < most), most]


class Graphs(Generic[K]):
    """A size that has no graph runs eagerly, on the same buffers.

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
        self._replays: dict[K, Work] = {}

    def check_kernels(
        self,
        sizes: Sequence[K],
        work: Callable[[K], Tensor],
        load_dummy_inputs: Callable[[K, int], None],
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
        sizes: Sequence[K],
        work: Callable[[K], Tensor],
        load_dummy_inputs: Callable[[K, int], None],
        possible: bool = True,
    ) -> None:
        """Capture a graph of each size, and compare its replay with an eager run.

        Put the largest size first, so that the others fit in its pool. All eager runs come before
        the first capture, which frees their memory, so the two never need memory side by side.

        A failure stops the start-up. When torch destroys a graph, it frees the cuBLAS workspace
        that the other graphs of its stream go on using, so it is not safe to serve without one.
        """
        if not self._ranks.all_min(possible):
            return
        expected = {}
        for size in sizes:
            load_dummy_inputs(size, _COMPARISON_SEED)
            expected[size] = work(size).to("cpu", copy=True)
        try:
            record = self._stream.recorder()
            for size in sizes:
                load_dummy_inputs(size, _CAPTURE_SEED)
                self._replays[size] = record(partial(work, size))
                load_dummy_inputs(size, _COMPARISON_SEED)
                replayed = self._replays[size]().cpu()
                difference = relative_error(replayed.float(), expected.pop(size).float())
                agrees = bool(difference <= _TOLERANCE)
                if not self._ranks.all_min(agrees):
                    raise ArithmeticError(f"the graph of size {size} differs from an eager run")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise StartupError(
                f"enforce_eager: the CUDA graphs of {self._name} cannot be captured "
                f"({summarise(error)}); set enforce_eager to serve without graphs, more slowly"
            ) from error

    def __contains__(self, size: K) -> bool:
        return size in self._replays

    def run(self, size: K, work: Callable[[K], Tensor]) -> Tensor:
        """The result is valid until the next run."""
        return self._replays[size]() if size in self._replays else work(size)

    def clear(self) -> None:
        self._replays = {}

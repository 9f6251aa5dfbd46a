"""Work on static buffers, in a few sizes, each replayed as a CUDA graph."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Generic, TypeVar

from torch import Tensor

from engine._api.errors import StartupError, summarise
from engine._ops.ranks import Ranks
from engine._ops.reference import Ops
from engine._runner.cuda.streams import Stream, Work

K = TypeVar("K", bound=Hashable)


class _DiffersError(ArithmeticError):
    """All ranks raise it together."""


def batch_sizes(most: int) -> list[int]:
    usual = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most, 64))
    return [*(size for size in usual if size < most), most]


class Graphs(Generic[K]):
    """What has no graph runs eagerly, on the same buffers.

    If the work sums over `ranks`, each takes the same path here, or their sums would not pair up.
    """

    def __init__(self, name: str, ops: Ops, stream: Stream, ranks: Ranks | None = None) -> None:
        self._name, self._ops, self._stream, self._ranks = name, ops, stream, ranks or Ranks()
        self._replays: dict[K, Work] = {}
        # Even those rejected: with a graph, torch may free the scratch of its stream's others.
        self._recorded: list[Work] = []

    def capture(
        self,
        sizes: Sequence[K],
        work: Callable[[K], Tensor],
        rehearse: Callable[[K, int], None],
        possible: Callable[[], bool] = lambda: True,
    ) -> None:
        """Before any request. `rehearse` fills the buffers for a size, from a seed.

        Put the largest size first, so that the rest fit its pool.
        """
        with self._ops.checking():
            for size in sizes:
                rehearse(size, 0)
                work(size)  # compiles and allocates, which a capture may not
        if not (self._ops.graphs and self._ranks.least(possible())):
            return
        try:
            record = self._stream.recorder()
            for size in sizes:
                rehearse(size, 0)
                self._recorded.append(replay := record(partial(work, size)))
                rehearse(size, 1)
                replayed = replay().float().clone()
                rehearse(size, 1)
                eager = work(size).float()
                if not self._ranks.least(bool((replayed - eager).norm() <= 0.01 * eager.norm())):
                    raise _DiffersError(f"the graph of size {size} differs from an eager run")
                self._replays[size] = replay
        except Exception as error:
            if self._ranks.size > 1 and not isinstance(error, _DiffersError):
                raise StartupError(  # as the others may be midway through a step
                    "tensor_parallel_size: a rank cannot record its CUDA graphs; set "
                    f"enforce_eager ({summarise(error)})"
                ) from error
            self._stream.mark().synchronize()  # raises if the device itself has failed
            self._replays = {}
            message = "CUDA graphs are off for %s, which is slower: %s"
            logging.getLogger("foveal").warning(message, self._name, summarise(error))

    def __contains__(self, size: K) -> bool:
        return size in self._replays

    def run(self, size: K, work: Callable[[K], Tensor]) -> Tensor:
        """The result is valid until the next run."""
        return self._replays[size]() if size in self._replays else work(size)

    def clear(self) -> None:
        self._replays, self._recorded = {}, []

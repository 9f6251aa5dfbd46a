"""A CUDA stream. On CPU tensors, all work is done at once and nothing is recorded."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

Work = Callable[[], Tensor]


class CudaEvent(Protocol):
    """A CUDA event, which completes once the stream has reached it."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _CompletedEvent:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class CudaStream:
    """The kernels of an `urgent` one go first wherever the device has a choice."""

    def __init__(self, device: torch.device, urgent: bool = False) -> None:
        self._stream = None
        if device.type == "cuda":
            torch.cuda.synchronize()  # the weights were written on another
            self._stream = torch.cuda.Stream(priority=-1 if urgent else 0)

    def current(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def record_event(self) -> CudaEvent:
        return _CompletedEvent() if self._stream is None else self._stream.record_event()

    def borrow(self, tensor: Tensor) -> Tensor:
        """Keeps another stream from using its memory again while this one may still read it."""
        if self._stream is not None:
            tensor.record_stream(self._stream)
        return tensor

    def recorder(self) -> Callable[[Work], Work]:
        """How to turn work into its replay. The graphs share one pool of memory.

        They are recorded on the stream that will replay them: cuBLAS keeps its scratch memory
        by stream, and two graphs that run at once must not share that.
        """
        if (stream := self._stream) is None:
            return lambda work: work
        pool = torch.cuda.graph_pool_handle()

        def record(work: Work) -> Work:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output = work()

            def replay() -> Tensor:
                graph.replay()
                return output

            return replay

        return record

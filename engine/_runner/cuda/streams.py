"""Wraps CUDA streams, events and graph capture, for the thread that launches steps.

That is the scheduler thread, or a follower's main thread. On CPU tensors, all work is done at once
and nothing is captured.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

Work = Callable[[], Tensor]


class CudaEvent(Protocol):
    """A CUDA event, which completes once the stream has reached it."""

    def query(self) -> bool:
        """Return whether the event has completed, without waiting."""

    def synchronize(self) -> None:
        """Block this thread until the event has completed."""


class _CompletedEvent:
    """The event of work on CPU tensors, which is complete as soon as it is recorded."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class CudaStream:
    """A CUDA stream. If it has `high_priority`, its kernels go first where there is a choice."""

    def __init__(self, device: torch.device, high_priority: bool = False) -> None:
        self._stream = None
        if device.type == "cuda":
            torch.cuda.synchronize()  # The weights were written on another stream.
            self._stream = torch.cuda.Stream(priority=-1 if high_priority else 0)

    def current(self) -> AbstractContextManager[object]:
        """Return a context in which this thread launches its kernels on this stream."""
        if self._stream is None:
            return nullcontext()
        return torch.cuda.stream(self._stream)

    def record_event(self) -> CudaEvent:
        """Return an event that completes after all the work queued on this stream so far."""
        if self._stream is None:
            return _CompletedEvent()
        event: CudaEvent = self._stream.record_event()
        return event

    def borrow(self, tensor: Tensor) -> Tensor:
        """Return another stream's tensor, whose memory is not reused while this one may read it."""
        if self._stream is not None:
            tensor.record_stream(self._stream)
        return tensor

    def recorder(self) -> Callable[[Work], Work]:
        """Return a function that captures work as a graph, and returns the function to replay it.

        The graphs of one recorder share a pool of memory. They are captured on the stream that will
        replay them, because cuBLAS keeps a workspace for each stream, and two graphs that run at
        once must not share one.
        """
        stream = self._stream
        if stream is None:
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

"""Stands in for NCCL's collectives, on the thread that runs the model in each rank.

The values travel over gloo, and a graph can capture the collectives.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, distributed

from bench.simulator.device import Device, on_the_host
from bench.simulator.tensors import DeviceTensor


class ProcessGroup:
    """Stands in for `ProcessGroupNCCL`, and for the handle of its work."""

    def __init__(self, gpu: Device, *options: Any) -> None:
        self._gpu = gpu
        self._gloo: Any = distributed.ProcessGroupGloo(*options)

    def allreduce(self, tensors: list[Tensor]) -> "ProcessGroup":
        """Sum one tensor over all ranks, in place."""
        return self._launch(self._gloo.allreduce, *tensors)

    def broadcast(self, tensors: list[Tensor]) -> "ProcessGroup":
        """Copy rank 0's tensor to all ranks."""
        return self._launch(self._gloo.broadcast, *tensors)

    def wait(self) -> None:
        """Do nothing, as with NCCL the stream waits, and the host does not."""

    def abort(self) -> None:
        """Do nothing, as gloo fails by itself when a rank's process ends."""

    def _launch(self, collective: Callable[[list[Tensor]], Any], tensor: Tensor) -> "ProcessGroup":
        gpu = self._gpu
        if not (isinstance(tensor, DeviceTensor) and tensor.is_contiguous()):
            raise gpu.fail("NCCL takes only contiguous tensors on the GPU")
        values = tensor.host

        def work() -> None:
            # Even without arithmetic the ranks meet, so that a collective with no partner hangs.
            payload = values.view(-1)[:1] if gpu.skips_arithmetic else values
            collective([payload]).wait()

        if not gpu.graph:
            with on_the_host():
                work()
        gpu.launch(work, [(tensor.allocation, True)], is_long=True)
        return self

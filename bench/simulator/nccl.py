"""NCCL's collectives on the simulated device. They travel over gloo, and can be captured."""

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
        return self._launch(self._gloo.allreduce, *tensors)

    def broadcast(self, tensors: list[Tensor]) -> "ProcessGroup":
        return self._launch(self._gloo.broadcast, *tensors)

    def wait(self) -> None:
        """With NCCL the stream waits, and the host does not."""

    def abort(self) -> None:
        """Gloo fails by itself when a rank's process ends."""

    def _launch(self, collective: Callable[[list[Tensor]], Any], tensor: Tensor) -> "ProcessGroup":
        gpu = self._gpu
        if not (isinstance(tensor, DeviceTensor) and tensor.is_contiguous()):
            raise gpu.fail("NCCL takes only contiguous tensors on the GPU")
        values = tensor.host

        def work() -> None:
            # Even without arithmetic the ranks meet, so that a collective with no partner hangs.
            collective([values.view(-1)[:1] if gpu.skips_arithmetic else values]).wait()

        if not gpu.graph:
            with on_the_host():
                work()
        gpu.launch(work, [(tensor.allocation, True)], is_long=True)
        return self

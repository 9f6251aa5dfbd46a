"""Tensors that say they are on the GPU, and the copies between those and the host.

Any thread may use such a tensor, though only one with an active `DeviceMode` can make the first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.simulator.device import Allocation, Arithmetic, Device

_MAX_POISONED_BYTES = 64 << 20  # A larger tensor is a cache, whose pages should stay untouched.
_MAX_CHEAP_VALUES = 1 << 16  # The arithmetic of a larger tensor may be skipped.


class Spec(NamedTuple):
    """How a tensor lies in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        """Return the layout of a tensor."""
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    @property
    def span(self) -> int:
        """Return the number of values from the tensor's first to its last."""
        if 0 in self.shape:
            return 0
        pairs = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in pairs)


class DeviceTensor(Tensor):
    """A tensor on the simulated GPU. `host` has its values, in a block of the allocator."""

    host: Tensor
    allocation: Allocation
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: Tensor, allocation: Allocation, device: torch.device) -> "DeviceTensor":
        self: DeviceTensor = Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
        )
        self.host = host
        self.allocation = allocation
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Serve the threads that have no active mode, such as one that reads embeddings."""
        kwargs = kwargs or {}
        operands = device_tensors([*args, *kwargs.values()])
        gpu = operands[0].allocation.gpu
        return gpu.mode.__torch_dispatch__(operator, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeviceTensor({tuple(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        """Return the values, by a blocking copy to the host."""
        return self.cpu().tolist()

    def record_stream(self, stream: Any) -> None:
        """Let the tensor be freed while this stream still uses it."""
        self.allocation.recorded_streams.add(stream)


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """Return the tensors among these values, and within their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def device_tensors(values: Sequence[Any]) -> list[DeviceTensor]:
    """Return those of `tensors_in` that are on the simulated GPU."""
    return [tensor for tensor in tensors_in(values) if isinstance(tensor, DeviceTensor)]


def allocate(gpu: Device, spec: Spec) -> DeviceTensor:
    """Return a tensor that holds whatever its block held before."""
    span = spec.span
    allocation = Allocation(gpu, span * spec.dtype.itemsize)
    block = allocation.block
    if span:
        flat = torch.frombuffer(block.segment, dtype=spec.dtype, count=span, offset=block.offset)
        host = flat.as_strided(spec.shape, spec.strides)
    else:
        host = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="cpu")
    return DeviceTensor(host, allocation, torch.device("cuda", gpu.index))


def poison(tensor: Tensor) -> None:
    """Fill a host tensor with NaN or -1, so that a read of it cannot pass for a right one."""
    if tensor.nbytes <= _MAX_POISONED_BYTES and tensor.dtype is not torch.bool:
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        tensor.view(integers.get(tensor.itemsize, tensor.dtype)).fill_(-1)


def is_costly(gpu: Device, tensors: Sequence[Tensor]) -> bool:
    """Return whether work on these tensors is left out when the device skips its arithmetic.

    Integers are kept if requests are to be answered later, as start-up prepares masks of them.
    """
    if not any(tensor.numel() > _MAX_CHEAP_VALUES for tensor in tensors):
        return False
    return gpu.arithmetic is Arithmetic.NEVER or any(
        tensor.is_floating_point() for tensor in tensors
    )


def upload(target: DeviceTensor, source: Tensor, non_blocking: bool) -> None:
    """Copy from the host. An asynchronous copy's source must not change until it has finished."""
    gpu = target.allocation.gpu
    is_asynchronous = _begin_copy(gpu, source, non_blocking)
    gpu.launch(None, [(target.allocation, True)])
    if source.is_meta:  # This is a weight that has no values.
        target.allocation.block.zero()
    else:
        target.host.copy_(source)
    if not is_asynchronous:
        gpu.wait("a blocking copy to the device")
        return
    sent = source.clone()

    def check_unchanged() -> None:
        if not torch.equal(_bytes(sent), _bytes(source)):
            gpu.report("pinned memory was rewritten before its copy to the device had finished")

    stream = gpu.current_stream()
    stream.on_completion.append((stream.launched, check_unchanged))


def download(target: Tensor, source: DeviceTensor, non_blocking: bool) -> None:
    """Copy to the host. An asynchronous copy lands only when the host waits for it."""
    gpu = source.allocation.gpu
    is_asynchronous = _begin_copy(gpu, target, non_blocking)
    gpu.launch(None, [(source.allocation, False)])
    if not is_asynchronous:
        gpu.wait("a blocking copy to the host")
        target.copy_(source.host)
        return
    address = target.data_ptr()
    if target.numel() and address in gpu.awaited_addresses:
        gpu.report("pinned memory is reused, though nobody waited for the last copy into it")
    gpu.awaited_addresses.add(address)
    values = source.host.clone()
    poison(target)

    def land() -> None:
        gpu.awaited_addresses.discard(address)
        target.copy_(values)

    stream = gpu.current_stream()
    stream.on_completion.append((stream.launched, land))


def _begin_copy(gpu: Device, on_host: Tensor, non_blocking: bool) -> bool:
    """Return whether the copy is asynchronous, which takes pinned memory."""
    if gpu.graph:
        raise gpu.fail("a copy between the host and the device is captured in a graph")
    return non_blocking and on_host.untyped_storage() in gpu.pinned


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)

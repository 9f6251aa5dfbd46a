"""Runs torch's operators on the simulated device, and enforces a GPU's rules on their operands.

An operator runs on the thread that calls it, and holds the device's lock while it computes.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from bench.simulator import library
from bench.simulator.device import Device
from bench.simulator.tensors import (
    DeviceTensor,
    Spec,
    allocate,
    device_tensors,
    download,
    is_costly,
    poison,
    tensors_in,
    upload,
)
from engine._models.general.placement import map_arguments

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_CPU = torch.device("cpu")
_META = torch.device("meta")


class _Traits(NamedTuple):
    """What an operator's schema and tags say about it."""

    is_composite: bool  # Torch builds it from other operators.
    is_view: bool
    is_indexing: bool
    is_long: bool
    is_uninitialised: bool
    reads_back: bool  # Its result's value or shape has to reach the host.
    takes_device: bool
    written: tuple[tuple[int, str], ...]  # It writes the arguments of these places and names.


@cache
def _traits(operator: Any) -> _Traits:
    name = operator.overloadpacket.__name__
    arguments = operator._schema.arguments
    has_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)
    return _Traits(
        is_composite=has_composite and name not in library.FUSED,
        is_view=operator.is_view or name == "_unsafe_view",
        is_indexing=name in _INDEXING,
        is_long=name in library.LONG,
        is_uninitialised="empty" in name,
        reads_back=name not in _INDEXING and not _READING_TAGS.isdisjoint(operator.tags),
        takes_device=any(argument.name == "device" for argument in arguments),
        written=tuple(
            (position, argument.name)
            for position, argument in enumerate(arguments)
            if argument.alias_info and argument.alias_info.is_write
        ),
    )


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.host if isinstance(tensor, DeviceTensor) else tensor


def _as_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _signature(value: Any) -> Hashable:
    """Return a key that is equal for arguments that give results of the same specs."""
    if isinstance(value, Tensor):
        return Spec.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value).__name__, value


def _written_tensors(traits: _Traits, args: Any, kwargs: Any) -> list[DeviceTensor]:
    """Return the device tensors that a call writes in place."""
    arguments = []
    for position, name in traits.written:
        if position < len(args):
            arguments.append(args[position])
        else:
            arguments.append(kwargs.get(name))
    return device_tensors(arguments)


def _is_cuda(value: Any) -> bool:
    return isinstance(value, torch.device) and value.type == "cuda"


def _changes_device(source: Tensor, options: dict[str, Any]) -> bool:
    target_device: torch.device = options.get("device") or source.device
    return target_device.type != source.device.type


class DeviceMode(TorchDispatchMode):
    """A dispatch mode that lets the thread on which it is active make tensors on the device."""

    def __init__(self, gpu: Device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._gpu = gpu
        self._inferred: dict[Hashable, Any] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = tensors_in([*args, *kwargs.values()])
        on_device = [tensor for tensor in operands if isinstance(tensor, DeviceTensor)]
        if not (on_device or _is_cuda(kwargs.get("device")) or any(map(_is_cuda, args))):
            return self._run_on_host(operator, args, kwargs)
        traits = _traits(operator)
        if traits.is_composite:
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        if traits.is_view:
            return self._view(operator, args, kwargs)
        with self._gpu.lock:
            if operator is aten._to_copy.default and _changes_device(args[0], kwargs):
                return self._move(args[0], kwargs)
            if operator is aten.copy_.default and len(on_device) == 1:
                return self._copy(*args, **kwargs)
            if torch.Tag.inplace_view in operator.tags:
                return self._reshape_in_place(operator, args, kwargs)
            self._check_devices(operator, args, operands)
            return self._compute(operator, args, kwargs, operands)

    def _run_on_host(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator that involves no device, and note any memory that it pins."""
        if operator is aten.pin_memory.default:
            result = args[0].clone()
        elif kwargs.get("pin_memory"):
            result = operator(*args, **kwargs | {"pin_memory": False})
        else:
            return operator(*args, **kwargs)
        self._gpu.pinned.add(result.untyped_storage())
        return result

    def _view(self, operator: Any, args: Any, kwargs: Any) -> Any:
        base = args[0]
        views = operator(*map_arguments(_on_host, args), **kwargs)
        return map_arguments(lambda view: DeviceTensor(view, base.allocation, base.device), views)

    def _reshape_in_place(self, operator: Any, args: Any, kwargs: Any) -> Any:
        tensor = args[0]
        tensor.host = operator(tensor.host.view(tensor.shape), *args[1:], **kwargs)
        return return_and_correct_aliasing(operator, args, kwargs, tensor)

    def _move(self, source: Tensor, options: dict[str, Any]) -> Tensor:
        """Carry out `to` between the host and the device."""
        device = options["device"]
        layout = torch.empty_like(
            _on_host(source),
            dtype=options.get("dtype"),
            device=_META,
            memory_format=options.get("memory_format") or torch.preserve_format,
        )
        non_blocking = options.get("non_blocking", False)
        if device == _META:
            return layout
        if _is_cuda(device):
            return self._copy(allocate(self._gpu, Spec.of(layout)), source, non_blocking)
        target = torch.empty_like(layout, device=_CPU)
        if non_blocking:  # Torch then allocates pinned memory.
            self._gpu.pinned.add(target.untyped_storage())
        return self._copy(target, source, non_blocking)

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if isinstance(target, DeviceTensor):
            upload(target, source, non_blocking)
        elif not target.is_meta:
            assert isinstance(source, DeviceTensor)
            download(target, source, non_blocking)
        return target

    def _check_devices(self, operator: Any, args: Any, operands: list[Tensor]) -> None:
        """Fail if the operands are on different devices.

        A scalar may stay on the host. So may an index, but torch then copies it and waits.
        """
        gpu = self._gpu
        on_host = [tensor for tensor in operands if not isinstance(tensor, DeviceTensor)]
        if _traits(operator).is_indexing:
            if not isinstance(args[0], DeviceTensor):
                raise gpu.fail(f"{operator} mixes a host tensor with indices or values on the GPU")
            indices = tensors_in(args[1])
            if not all(isinstance(tensor, DeviceTensor) for tensor in indices):
                gpu.wait("indexing with a host tensor")
            index_ids = {id(index) for index in indices}
            on_host = [tensor for tensor in on_host if id(tensor) not in index_ids]
        if len(on_host) < len(operands) and any(tensor.ndim for tensor in on_host):
            raise gpu.fail(f"{operator} expects all of its tensors to be on one device")

    def _compute(self, operator: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        """Allocate an operator's results and launch it. During a capture it is only recorded."""
        gpu = self._gpu
        traits = _traits(operator)
        reads_back = library.reads_back(operator, args, kwargs, traits.reads_back)
        if reads_back:
            gpu.wait(f"reading back in {operator}")
        host_args = map_arguments(_on_host, args)
        host_kwargs = map_arguments(_on_host, kwargs)
        if traits.takes_device:
            if not _is_cuda(kwargs.get("device") or operands[0].device):
                return self._run_on_host(operator, host_args, host_kwargs)
            host_kwargs["device"] = _CPU
        implementation = library.implementation(operator)
        written = _written_tensors(traits, args, kwargs)

        def run() -> Any:
            return implementation(*host_args, **host_kwargs)

        deferred = gpu.graph or gpu.only_launching or gpu.skips_arithmetic or traits.takes_device
        computed = None
        if written:
            result = written[0] if len(written) == 1 else tuple(written)
        elif deferred and not reads_back:
            specs = self._infer(operator, host_args, host_kwargs)
            result = map_arguments(lambda spec: allocate(gpu, spec), specs, Spec)
        else:
            computed = run()
            result = map_arguments(lambda tensor: allocate(gpu, Spec.of(tensor)), computed)
        outputs = [] if written else device_tensors([result])
        library.reserve_workspace(gpu, operator, args, kwargs)

        if traits.is_uninitialised:
            self._leave_unwritten(outputs)
            return result
        work = _Work(gpu, run, outputs, is_costly(gpu, operands + outputs))
        if computed is not None:
            work.store(computed)
        elif not (gpu.graph or gpu.only_launching):
            work()
        uses = [(tensor.allocation, False) for tensor in device_tensors(operands)]
        uses += [(tensor.allocation, True) for tensor in written + outputs]
        gpu.launch(None if gpu.only_launching else work, uses, traits.is_long)
        return result

    def _infer(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Return the specs of an operator's results, without computing them."""
        key = (operator, _signature(args), _signature(list(kwargs.items())))
        if key not in self._inferred:
            meta_kwargs = map_arguments(_as_meta, kwargs)
            if _traits(operator).takes_device:
                meta_kwargs["device"] = _META
            results = library.inference(operator)(*map_arguments(_as_meta, args), **meta_kwargs)
            self._inferred[key] = map_arguments(Spec.of, results)
        return self._inferred[key]

    def _leave_unwritten(self, tensors: Sequence[DeviceTensor]) -> None:
        """Fill the results of `empty` and its like, so that nothing relies on stale values."""
        if self._gpu.graph:  # The pool's memory may hold the output of another graph.
            return
        for tensor in tensors:
            if self._gpu.skips_arithmetic:
                tensor.allocation.block.zero()
            else:
                poison(tensor.host)


class _Work:
    """Computes one operator. It holds addresses, as a graph does, and keeps no allocation alive."""

    def __init__(
        self, gpu: Device, run: Callable[[], Any], outputs: list[DeviceTensor], costly: bool
    ) -> None:
        self._gpu = gpu
        self._run = run
        self._costly = costly
        self._outputs = [tensor.host for tensor in outputs]
        self._blocks = [tensor.allocation.block.frozen() for tensor in outputs] if costly else []

    def __call__(self) -> None:
        if self._costly and self._gpu.skips_arithmetic:
            for block in self._blocks:
                block.zero()
        else:
            self.store(self._run())

    def store(self, results: Any) -> None:
        """Copy the operator's results to their places on the device."""
        for output, values in zip(self._outputs, tensors_in([results]), strict=False):
            output.copy_(values)

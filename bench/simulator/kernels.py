"""Stands in for Triton on the simulated device, on the thread that launches a kernel.

A launch is checked but not run, and the reference op gives the values. The kernels' own arithmetic
is tested in Triton's interpreter.
"""

import inspect
import os
import shutil
from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any

import msgspec
from torch import Tensor
from triton.runtime.jit import JITFunction

from bench.simulator.device import Device, EnginePhase, on_the_host
from bench.simulator.tensors import DeviceTensor
from engine._ops.cuda.kernels import reference_of
from engine._ops.reference.kernels import TorchKernels

_MAX_PROGRAMS = 65535  # This limits the second and third axes of a grid.
# The kernels take a stride for these operands, or know how they lie.
_MAY_BE_STRIDED = {"keys", "values", "cells", "tables", "scales", "zeros"}


@cache
def _parameters(kernel: Any) -> dict[str, Any]:
    """Return a kernel's parameters by name, also where Triton's interpreter has taken it over."""
    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    return {parameter.name: parameter for parameter in kernel.params}


def _specialisation(parameter: Any, value: Any) -> Hashable:
    """Return the traits of an argument or launch option for which Triton compiles anew."""
    if parameter is None or parameter.is_constexpr or isinstance(value, bool):
        return str(value)
    if isinstance(value, Tensor):
        is_aligned = int(value.storage_offset()) * value.itemsize % 16 == 0
        ignores = parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
        return value.dtype, is_aligned or ignores
    if isinstance(value, int) and not parameter.do_not_specialize:
        return value == 1, value % 16 == 0
    return type(value).__name__


def _has_c_compiler() -> bool:
    """Return whether Triton would find a compiler, with which it builds its launchers."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return any(map(shutil.which, names))


class Launcher:
    """Stands in for `kernel[grid](...)`."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self._compiled: set[Hashable] = set()

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Check a launch's grid and operands, and report a compilation that comes too late."""
        gpu = self._gpu
        name = kernel.fn.__name__
        if not self._compiled and not _has_c_compiler():
            raise RuntimeError("Failed to find C compiler.")
        parameters = _parameters(kernel)
        arguments = dict(zip(parameters, args, strict=False)) | options
        if max(grid[1:], default=1) > _MAX_PROGRAMS:
            raise gpu.fail(f"the grid {grid} of the kernel {name} is too large")
        uses = []
        for key, value in arguments.items():
            if isinstance(value, DeviceTensor):
                uses.append((value.allocation, False))
                if not (value.is_contiguous() or key in _MAY_BE_STRIDED):
                    gpu.report(f"the kernel {name} gets a strided tensor for {key}")
            elif isinstance(value, Tensor):
                raise gpu.fail(f"the kernel {name} gets a host tensor for {key}")
        traits = [_specialisation(parameters.get(key), value) for key, value in arguments.items()]
        variant = (name, tuple(traits))
        if variant not in self._compiled and (gpu.graph or gpu.phase is EnginePhase.SERVING):
            gpu.report(f"the kernel {name} is compiled after the warm-up")
        self._compiled.add(variant)
        gpu.launch(None, uses, is_long=True)


def _on_host(value: Any) -> Any:
    """Return an argument with each of its device tensors replaced by its host values."""
    if isinstance(value, msgspec.Struct):
        names = [name for name in value.__struct_fields__ if name != "plans"]
        return type(value)(**{name: _on_host(getattr(value, name)) for name in names})
    return value.host if isinstance(value, DeviceTensor) else value


def _operands(value: Any) -> list[DeviceTensor]:
    """Return the device tensors within an argument."""
    if isinstance(value, msgspec.Struct):
        return [tensor for field in msgspec.structs.astuple(value) for tensor in _operands(field)]
    return [value] if isinstance(value, DeviceTensor) else []


def with_reference_values(gpu: Device, op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a method of `TritonKernels` so that it gives the reference's values.

    Its own code allocates and launches, and then one more launch writes those into its result.
    """
    reference = reference_of(op.__name__)
    _, *names = inspect.signature(op).parameters

    @wraps(op)
    def run(kernels: TorchKernels, *args: Any, **options: Any) -> Tensor:
        if not kernels.can_capture(op.__name__):  # Then it is the reference, and reads back.
            return op(kernels, *args, **options)
        arguments = dict(zip(names, args, strict=False)) | options
        gpu.only_launching = True
        try:
            result = op(kernels, **arguments)
        finally:
            gpu.only_launching = False
        assert isinstance(result, DeviceTensor)
        host_kernels = TorchKernels("cpu", kernels.dtype)
        host_arguments = {name: _on_host(value) for name, value in arguments.items()}
        output = result.host
        block = result.allocation.block.frozen()
        operands = [tensor for value in arguments.values() for tensor in _operands(value)]
        is_in_place = any(operand is result for operand in operands)

        def work() -> None:
            if not gpu.skips_arithmetic:
                output.copy_(reference(host_kernels, **host_arguments))
            elif not is_in_place:
                block.zero()

        if not gpu.graph:
            with on_the_host():
                work()
        uses = [(operand.allocation, False) for operand in operands]
        gpu.launch(work, [*uses, (result.allocation, True)], is_long=True)
        return result

    return run

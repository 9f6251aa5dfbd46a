"""Puts the simulated device in the place of `torch.cuda`, Triton's launcher and NCCL.

The main thread applies the patches, and they hold for the whole process.
"""

import itertools
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import msgspec
import torch
import transformers.modeling_utils  # noqa: F401  A later import would look for devices.
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map_only
from triton.runtime import KernelInterface

from bench.harness.cards import Card
from bench.simulator import kernels, nccl
from bench.simulator.device import Arithmetic, Device, EnginePhase, Graph, SimulatedStream
from bench.simulator.dispatch import DeviceMode
from bench.simulator.tensors import DeviceTensor
from engine import Settings
from engine._models.general.text_model import TextModel
from engine._ops.cuda.kernels import TritonKernels, _checked
from engine._ops.cuda.trial import Trial
from engine._ops.device import DeviceOps
from engine._ops.ranks import Ranks
from engine._ops.reference.kernels import TorchKernels
from engine._runner import startup
from engine._runner.cuda.runner import CudaRunner
from engine._runner.ranks import processes

_GPUS_IN_A_MACHINE = 8

Patch = Callable[[Any, str, Any], None]


@contextmanager
def simulate(card: Card, arithmetic: Arithmetic = Arithmetic.ALWAYS) -> Iterator[Device]:
    """Give this process a GPU, for one engine at a time. Enter it on the main thread.

    The other ranks of an engine each get such a GPU too, and their violations are added to this
    one's on leaving.
    """
    gpu = Device(card, arithmetic)
    gpu.mode = DeviceMode(gpu)
    # Without a driver, torch's CUDA device guard raises. Its replacement lives with this thread.
    torch._C._ensureCUDADeviceGuardSet()
    with ExitStack() as stack:

        def patch(owner: Any, name: str, replacement: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, replacement))

        _patch_cuda(gpu, patch)
        _patch_constructors(patch)
        _patch_kernels(gpu, patch)
        _follow_the_engine(gpu, patch)
        log = stack.enter_context(tempfile.NamedTemporaryFile("r"))
        stack.callback(lambda: gpu.violations.update(log.read().splitlines()))
        _patch_ranks(gpu, patch, log.name)
        yield gpu


def _patch_cuda(gpu: Device, patch: Patch) -> None:
    """Replace the functions of `torch.cuda` that the engine calls."""
    card = gpu.card
    allocator = gpu.allocator
    major, minor = divmod(card.capability, 10)
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        shared_memory_per_block_optin=card.shared_kib << 10,
        memory_clock_rate=card.memory_khz,
        memory_bus_width=card.bus_bits,
    )
    replacements: dict[str, Any] = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_: major >= 8,
        "device_count": lambda: _GPUS_IN_A_MACHINE,
        "current_device": lambda: gpu.index,
        "set_device": partial(setattr, gpu, "index"),
        "get_device_properties": lambda *_: properties,
        "get_device_capability": lambda *_: (major, minor),
        "Stream": partial(SimulatedStream, gpu),
        "stream": gpu.using,
        "current_stream": gpu.current_stream,
        "synchronize": gpu.synchronize,
        "CUDAGraph": partial(Graph, gpu),
        "graph": lambda graph, pool, stream, **_: gpu.capturing(graph, pool, stream),
        "graph_pool_handle": itertools.count().__next__,
        "is_current_stream_capturing": lambda: gpu.graph is not None,
        "empty_cache": allocator.empty_cache,
        "mem_get_info": lambda: (allocator.free_bytes, allocator.total_bytes),
        "memory_allocated": allocator.allocated_bytes,
        "memory_reserved": lambda: allocator.reserved_bytes,
    }
    for name, replacement in replacements.items():
        patch(torch.cuda, name, replacement)


def _patch_constructors(patch: Patch) -> None:
    """Replace the two constructors that reach the driver without passing the dispatcher."""
    real_generator = torch.Generator
    real_tensor = torch.tensor
    _device_constructors()  # This caches torch's own functions, for `with torch.device`.

    class Generator(torch.Generator):
        def __new__(cls, device: Any = "cpu") -> "Generator":
            return real_generator.__new__(cls)

    def tensor(data: Any, *args: Any, **options: Any) -> torch.Tensor:
        numbers = tree_map_only(DeviceTensor, DeviceTensor.tolist, data)
        return real_tensor(numbers, *args, **options)

    patch(torch, "Generator", Generator)
    patch(torch, "tensor", tensor)


def _patch_kernels(gpu: Device, patch: Patch) -> None:
    """Check Triton's launches, and take each kernel's values from the reference."""
    launcher = kernels.Launcher(gpu)

    def bind_grid(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(launcher.launch, kernel, grid)

    patch(KernelInterface, "__getitem__", bind_grid)
    checked = TritonKernels.attention.__code__  # All methods that `_checked` wraps share this code.
    for name, op in list(vars(TritonKernels).items()):
        if getattr(op, "__code__", None) is checked:
            simulated = kernels.with_reference_values(gpu, op.__wrapped__)
            patch(TritonKernels, name, _checked(simulated))
    patch(TritonKernels, "chunked_rule", None)  # fla-core tunes its kernels by timing them.
    compare = Trial.compare

    def compare_if_computed(trial: Trial, reference: Any) -> tuple[torch.Tensor, float]:
        result, error = compare(trial, reference)
        if gpu.skips_arithmetic:
            error = 0.0
        return result, error

    patch(Trial, "compare", compare_if_computed)


def _follow_the_engine(gpu: Device, patch: Patch) -> None:
    """Activate the device on the scheduler thread, and tell it which phase the engine is in."""
    fastest_ops = startup.fastest_ops  # type: ignore[attr-defined]
    start = CudaRunner.__init__
    close = CudaRunner.close
    hidden_states = TextModel.hidden_states

    def open_ops(settings: Settings, threads: int, ranks: Ranks | None, bf16: bool) -> DeviceOps:
        if settings.device == "cpu":
            return fastest_ops(settings, threads, ranks, bf16)
        gpu.phase = EnginePhase.LOADING
        gpu.scheduler_thread = threading.current_thread()
        with ExitStack() as stack:
            stack.enter_context(_activated(gpu))
            ops = fastest_ops(settings, threads, ranks, bf16)
            stack.callback(ops.close)
            ops.close = stack.pop_all().close  # type: ignore[method-assign]
        # Torch's own ops read back by design, and are used only where the user has asked.
        gpu.waits_are_expected = ops.kernels.name == TorchKernels.name
        return ops

    def start_runner(runner: CudaRunner, *args: Any) -> None:
        gpu.phase = EnginePhase.STARTING
        start(runner, *args)
        gpu.phase = EnginePhase.SERVING

    def close_runner(runner: CudaRunner) -> None:
        gpu.phase = EnginePhase.CLOSING
        close(runner)

    def run_text_model(*args: Any) -> torch.Tensor:
        """Allow waits, as `transformers`' layers may read back and so get no graph."""
        with mock.patch.object(gpu, "waits_are_expected", True):
            return hidden_states(*args)

    patch(startup, "fastest_ops", open_ops)
    patch(CudaRunner, "__init__", start_runner)
    patch(CudaRunner, "close", close_runner)
    patch(TextModel, "hidden_states", run_text_model)


@contextmanager
def _activated(gpu: Device) -> Iterator[None]:
    """Let this thread make tensors on the device."""
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` moves its result with `to`
    try:
        with gpu.mode:
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(False)


def _patch_ranks(gpu: Device, patch: Patch, log_path: str) -> None:
    """Replace NCCL, and start the other ranks on simulated GPUs that log to this path."""
    patch(torch.distributed, "ProcessGroupNCCL", partial(nccl.ProcessGroup, gpu))
    argument = msgspec.json.encode((gpu.card, gpu.arithmetic, log_path)).decode()
    patch(processes, "COMMAND", (sys.executable, "-P", "-m", f"{__package__}.follower", argument))

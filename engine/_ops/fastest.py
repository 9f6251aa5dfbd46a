"""Chooses the device, and the fastest kernels for it, from the settings.

It runs at start-up, on the thread that will own the device.
"""

import logging

import torch

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._ops.cuda.support import triton_ops
from engine._ops.device import DeviceOps
from engine._ops.quantised_matrix import FP8
from engine._ops.ranks import Ranks

log = logging.getLogger("foveal")


def device_of(settings: Settings) -> str:
    """Return the name of the device to use, with `auto` resolved."""
    if settings.device != "auto":
        return settings.device
    if torch.cuda.is_available() and settings.quantization != "int8":
        return "cuda"
    return "cpu"


def fastest_ops(
    settings: Settings, threads: int, ranks: Ranks | None = None, prefers_bf16: bool = False
) -> DeviceOps:
    """Open the device with its fastest kernels. Raise `StartupError` if a GPU cannot run them.

    With `prefers_bf16`, `dtype=auto` means bf16 on a CPU that has it.
    """
    device = device_of(settings)
    if device == "cpu":
        return _cpu_ops(settings, threads, ranks, prefers_bf16)
    return _cuda_ops(settings, device, ranks)


def _cpu_ops(
    settings: Settings, threads: int, ranks: Ranks | None, prefers_bf16: bool
) -> DeviceOps:
    if settings.dtype == "float16":
        log.warning("dtype float16 is ignored: the CPU computes in float32")
    if settings.kv_cache_dtype != "auto":
        log.warning("kv_cache_dtype fp8 is ignored: a CPU keeps keys and values in bf16 or fp32")
    try:
        from engine._ops.cpu.device import CpuOps
        from engine._ops.cpu.variants import fastest_variant
    except ImportError:
        log.warning(
            "The C kernels are not built, so the slower torch ops are in use, in float32. "
            "Install a C compiler and reinstall Foveal."
        )
        return DeviceOps(ranks=ranks)
    allows_bf16 = prefers_bf16 if settings.dtype == "auto" else settings.dtype == "bfloat16"
    variant = fastest_variant(allows_bf16)
    if settings.dtype == "bfloat16" and variant.dtype is not torch.bfloat16:
        log.warning("dtype bfloat16 is ignored: without AVX512-BF16, the CPU uses float32")
    return CpuOps(threads, variant, ranks=ranks)


def _cuda_ops(settings: Settings, device: str, ranks: Ranks | None) -> DeviceOps:
    _select_gpu(device)
    if settings.quantization == "int8":
        raise StartupError("quantization: int8 runs on the CPU only")
    auto_dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    dtype = auto_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    cache_dtype = FP8 if settings.kv_cache_dtype == "fp8" else dtype

    # cuDNN's attention takes up to a second to plan each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if dtype is torch.float32:
        # By default, convolutions would round their inputs to 11 bits.
        torch.backends.cudnn.allow_tf32 = False
    if settings.gpu_kernels == "torch":
        return DeviceOps("cuda", dtype, cache_dtype=cache_dtype, ranks=ranks)
    return triton_ops(dtype, cache_dtype, ranks)


def _select_gpu(device: str) -> None:
    """Make the GPU that `device` names current for this thread, the only one that uses it."""
    if not torch.cuda.is_available():
        raise StartupError("device: torch finds no CUDA device")
    _, _, index = device.partition(":")
    if not index:
        return
    num_gpus = torch.cuda.device_count()
    if int(index) >= num_gpus:
        raise StartupError(f"device: there is no {device}; torch finds {num_gpus}, from cuda:0")
    torch.cuda.set_device(int(index))

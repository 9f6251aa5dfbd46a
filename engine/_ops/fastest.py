"""Picks the ops for the device."""

import logging

import torch

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._ops.cuda.support import triton_ops
from engine._ops.narrow import FP8
from engine._ops.reference import Ops

log = logging.getLogger("foveal")


def device_of(settings: Settings) -> str:
    if settings.device != "auto":
        return settings.device
    return "cuda" if torch.cuda.is_available() and settings.quantization != "int8" else "cpu"


def fastest_ops(settings: Settings, threads: int) -> Ops:
    """Return the kernels for the device. A GPU that cannot run them is a `StartupError`."""
    device = device_of(settings)
    if device == "cpu":
        return _cpu_ops(settings, threads)
    ops = _cuda_ops(settings, device)
    if settings.kv_cache_dtype == "fp8":
        ops.cache_dtype = FP8
    return ops


def _cpu_ops(settings: Settings, threads: int) -> Ops:
    if settings.dtype == "float16":
        log.warning("dtype float16 is ignored: the CPU computes in float32, or if asked, bfloat16")
    if settings.kv_cache_dtype != "auto":
        log.warning("kv_cache_dtype fp8 is ignored: the CPU keeps keys and values in float32")
    try:
        from engine._ops.cpu.bf16 import Bf16Ops, has_bf16
        from engine._ops.cpu.ops import CpuOps
    except ImportError:
        log.warning(
            "The C kernels are not built, so the slower torch ops are in use, in float32. "
            "Install a C compiler and reinstall Foveal."
        )
        return Ops()
    if settings.dtype == "bfloat16":
        if has_bf16():
            return Bf16Ops(threads)
        log.warning("dtype bfloat16 is ignored: without AVX512-BF16 or AMX, the CPU uses float32")
    return CpuOps(threads)


def _cuda_ops(settings: Settings, device: str) -> Ops:
    if not torch.cuda.is_available():
        raise StartupError("device: torch finds no CUDA device")
    if index := device.partition(":")[2]:
        if int(index) >= (count := torch.cuda.device_count()):
            raise StartupError(f"device: there is no {device}; torch finds {count}, from cuda:0")
        torch.cuda.set_device(int(index))  # for this thread, the only one that uses it
    if settings.quantization == "int8":
        raise StartupError("quantization: int8 runs on the CPU only")
    narrow = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    dtype = narrow if settings.dtype == "auto" else getattr(torch, settings.dtype)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it takes up to a second to plan each new length
    if dtype is torch.float32:  # by default, convolutions would round their inputs to 11 bits
        torch.backends.cudnn.allow_tf32 = False
    if settings.gpu_kernels == "torch":
        return Ops("cuda", dtype)
    return triton_ops(dtype)

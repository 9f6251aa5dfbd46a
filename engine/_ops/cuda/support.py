"""Checks that this GPU and this machine can run the Triton kernels, before any weight is loaded."""

import torch

from engine._api.errors import summarise
from engine._ops.cuda.refusal import cannot_run
from engine._ops.device import DeviceOps
from engine._ops.ranks import Ranks

_AMPERE = (8, 0)  # Before it, Triton uses no tensor cores and FlashAttention is missing.


def triton_ops(dtype: torch.dtype, cache_dtype: torch.dtype, ranks: Ranks | None) -> DeviceOps:
    """Open the current GPU with the Triton kernels, or raise a `StartupError` with the way out."""
    if torch.version.hip:
        raise cannot_run("the kernels are for NVIDIA's GPUs, and this torch is built for ROCm")
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) < _AMPERE:
        raise cannot_run(f"the kernels need sm_80 (Ampere) or later, and this is sm_{major}{minor}")
    try:
        from engine._ops.cuda.device import CudaOps
    except ImportError as error:
        cure = "install the version of Triton that goes with this torch"
        raise cannot_run(f"the kernels cannot be imported ({summarise(error)})", cure) from error
    ops = CudaOps("cuda", dtype, cache_dtype=cache_dtype, ranks=ranks)
    try:
        # Triton builds a launcher in C at its first launch.
        ops.kernels.swiglu(torch.zeros(1, 2, dtype=dtype, device=ops.device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cure = "if a C compiler or Python's headers are missing, install them"
        raise cannot_run(f"Triton cannot launch a kernel ({summarise(error)})", cure) from error
    return ops

"""The few hot operations of the decoder: a torch reference, and kernels that match it."""

import logging

from engine.ops.reference import Batch, HeadNorm, LayerCache, Ops, Weight

__all__ = ["Batch", "HeadNorm", "LayerCache", "Ops", "Weight", "fastest_ops"]


def fastest_ops(threads: int) -> Ops:
    """The C kernels if they were built, else the reference, with a warning."""
    try:
        from engine.ops.cpu import CpuOps
    except ImportError:
        logging.getLogger("foveal").warning(
            "The C kernels are not built, so the slower torch ops are in use. "
            "Install a C compiler and reinstall Foveal."
        )
        return Ops()
    return CpuOps(threads)

"""The CPU as a device: it owns the C kernels' threads, and lays out the KV cache for them."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from engine._ops.cpu.amx import OneDnnPacker, has_amx
from engine._ops.cpu.kernels import CKernels
from engine._ops.cpu.packing import PanelPacker
from engine._ops.cpu.variants import Variant
from engine._ops.device import DeviceOps
from engine._ops.ranks import Ranks


class CpuOps(DeviceOps):
    """The CPU with the C kernels. Only one thread may use it at a time.

    Activations are fp32 in every variant. The bf16 one rounds them as a matmul reads them.
    """

    def __init__(self, threads: int, variant: Variant, *, ranks: Ranks | None = None) -> None:
        ranks = ranks or Ranks()
        kernels = CKernels(threads, variant, ranks)
        uses_amx = variant.dtype is torch.bfloat16 and has_amx()
        super().__init__(
            cache_dtype=variant.dtype,
            ranks=ranks,
            kernels=kernels,
            packer=PanelPacker(variant),
            tower_packer=OneDnnPacker(variant) if uses_amx else None,
        )
        self._c_kernels = kernels

    def use_threads(self, count: int | None) -> None:
        self._c_kernels.use_threads(count)

    def close(self) -> None:
        self._c_kernels.close()

    def _allocate_pool(self, num_bytes: int) -> Tensor:
        # The tapes point into the earlier caches, and the new list of caches may get the same id.
        self._c_kernels.drop_tapes()
        pages = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # Not every system has huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=torch.uint8)

    def _view_keys(self, memory: Tensor) -> Tensor:
        """Only give the keys their shape. `native/attention.h` orders the values within a head."""
        return memory.view(memory.mT.shape)

"""The CPU as a device: it owns the C kernels' threads, and lays out the KV cache for them."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from engine._ops.cpu.bf16 import Bf16Kernels
from engine._ops.cpu.kernels import CKernels
from engine._ops.cpu.packing import PanelPacker
from engine._ops.device import DeviceOps
from engine._ops.ranks import Ranks


class CpuOps(DeviceOps):
    """The CPU with the C kernels. Only one thread may use it at a time.

    `variant` indexes the instruction sets that this processor runs, best first. With `bf16`, the
    matmuls of towers and of long prefills are computed in bf16.
    """

    def __init__(
        self, threads: int, variant: int = 0, *, ranks: Ranks | None = None, bf16: bool = False
    ) -> None:
        ranks = ranks or Ranks()
        kernels = (
            Bf16Kernels(threads, variant, ranks) if bf16 else CKernels(threads, variant, ranks)
        )
        super().__init__(
            ranks=ranks,
            kernels=kernels,
            packer=PanelPacker(kernels.lanes),
            prefill_weights=kernels.weights if isinstance(kernels, Bf16Kernels) else None,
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
        """Store the keys transposed, so that the scores of a block are one SIMD vector."""
        return memory.view(memory.mT.shape)

"""A GPU with the Triton kernels, as a device. Importing this imports Triton."""

import torch

from engine._ops.cuda.kernels import TritonKernels
from engine._ops.cuda.packing import TritonPacker
from engine._ops.device import DeviceOps
from engine._ops.ranks import Ranks


class CudaOps(DeviceOps):
    """The current GPU with the Triton kernels. On `cpu`, they run in Triton's interpreter."""

    def __init__(
        self,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        cache_dtype: torch.dtype | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        super().__init__(
            device,
            dtype,
            cache_dtype=cache_dtype,
            ranks=ranks,
            kernels=TritonKernels(device, dtype, ranks),
            packer=TritonPacker(device, dtype),
        )

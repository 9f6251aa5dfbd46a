"""The device that a model computes on: its dtypes, its tensors and its KV cache's memory."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from engine._ops.kernels import Kernels
from engine._ops.operands import BlockTensors, Cache, LayerCache, StateCache
from engine._ops.packing import WeightPacker
from engine._ops.paging import (
    BLOCK_SIZE,
    BlockTensorsSpec,
    CacheSpec,
    KVCacheLayout,
    KVSpec,
    StateSpec,
    lay_out,
)
from engine._ops.ranks import Ranks
from engine._ops.reference.kernels import TorchKernels


class DeviceOps:
    """One device, with the kernels that run on it and the packer of their weights.

    By default those are torch's, which run anywhere. `CpuOps` and `CudaOps` bring faster ones.
    """

    def __init__(
        self,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        cache_dtype: torch.dtype | None = None,
        ranks: Ranks | None = None,
        kernels: Kernels | None = None,
        packer: WeightPacker | None = None,
        tower_packer: WeightPacker | None = None,
    ) -> None:
        self.device: Final = torch.device(device)
        self.dtype: Final = dtype  # The activations have this type.
        self.cache_dtype: Final = cache_dtype or dtype  # Cached keys and values have this one.
        self.ranks: Final = ranks or Ranks()
        self.kernels: Final[Kernels] = kernels or TorchKernels(device, dtype, self.ranks)
        self.packer: Final = packer or WeightPacker(device, dtype)
        self.tower_packer: Final = tower_packer or self.packer  # This is for linear layers only.

    def use_threads(self, count: int | None) -> None:
        """Limit the C kernels, if there are any, to this many threads. None lifts the limit."""

    def close(self) -> None:
        """Stop the kernels' threads, and release the device memory that is not in use."""
        if self.device.type == "cuda":
            with suppress(RuntimeError):  # The device may have failed.
                torch.cuda.empty_cache()

    def place(self, tensor: Tensor, full_precision: bool = False) -> Tensor:
        """Return a contiguous copy on the device, in `dtype`, or in fp32 if `full_precision`."""
        dtype = torch.float32 if full_precision else self.dtype
        return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def send(self, data: Tensor | NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Copy data to the device without waiting, and return the tensor that receives it.

        The copy goes through pinned memory, which torch keeps until the copy has finished.
        """
        tensor = torch.as_tensor(data)
        if tensor.device.type != self.device.type:
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            tensor = pinned.copy_(tensor)
        if into is None:
            return tensor.to(self.device, non_blocking=True)
        return into.copy_(tensor, non_blocking=True)

    def receive(self, tensor: Tensor) -> Tensor:
        """Return a tensor on the host. On a GPU, this waits for the current stream to reach it."""
        if tensor.is_cpu:
            return tensor
        received = tensor.to("cpu", non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
        return received

    def allocate_cache(
        self, specs: Sequence[CacheSpec], num_blocks: int, dtype: torch.dtype | None = None
    ) -> list[Cache]:
        """Allocate one pool of blocks, and return each layer's view of it.

        The pool is not initialised, so a page costs memory only once a block on it has been used.
        """
        dtype = dtype or self.cache_dtype
        layout = lay_out(specs, dtype.itemsize)
        pool = self._allocate_pool(num_blocks * layout.block_bytes).view(num_blocks, -1)
        caches: list[Cache] = []
        for spec, offset in zip(specs, layout.offsets, strict=True):
            if isinstance(spec, int):
                lender = caches[spec]
                assert isinstance(lender, LayerCache)
                caches.append(replace(lender, borrowed=True))
            elif isinstance(spec, StateSpec):
                cells = pool.view(torch.float32).unfold(1, layout.cell_values, layout.cell_values)
                caches.append(StateCache(cells, first=offset, blocks=layout.state_blocks))
            elif isinstance(spec, BlockTensorsSpec):
                caches.append(_view_tensors(pool[:, offset:].view(dtype), spec))
            else:
                caches.append(self._view_layer(pool, layout, spec, offset, dtype))
        return caches

    def _view_layer(
        self, pool: Tensor, layout: KVCacheLayout, spec: KVSpec, offset: int, dtype: torch.dtype
    ) -> LayerCache:
        """Return the keys and values of the attention layer that starts at this byte offset."""
        part, first_byte = divmod(offset, layout.block_bytes)
        memory = pool[:, first_byte:].view(dtype)[:, : spec.block_values]
        keys, values = memory.view(len(pool), 2, spec.heads, BLOCK_SIZE, spec.head_dim).unbind(1)
        num_parts = layout.window_blocks if spec.window else 1
        return LayerCache(self._view_keys(keys), values, part=part, parts=num_parts)

    def _allocate_pool(self, num_bytes: int) -> Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, device=self.device)

    def _view_keys(self, memory: Tensor) -> Tensor:
        """Give the keys' memory the shape [blocks, kv_heads, head_dim, BLOCK_SIZE].

        Keys are stored as values are, so that one head of a token is one contiguous read.
        """
        return memory.transpose(2, 3)


def _view_tensors(memory: Tensor, spec: BlockTensorsSpec) -> BlockTensors:
    """Return a layer's tensors, which follow one another from the start of each row of `memory`."""
    tensors = []
    start = 0
    for shape in spec.shapes:
        end = start + math.prod(shape)
        tensors.append(memory[:, start:end].unflatten(1, shape))
        start = end
    return BlockTensors(tuple(tensors))

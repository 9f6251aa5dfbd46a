"""The hot operations on the Triton kernels. Products are cuBLAS's, through the reference."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine._ops.cuda import kernels
from engine._ops.reference import Batch, HeadNorm, LayerCache, Ops

_PROGRAMS = 256  # about two for each multiprocessor; with fewer, contexts are split
_MAX_SPLITS = 16


class CudaOps(Ops):
    """No method waits for the device or reads a value from it, so a step can be captured."""

    name = "triton"
    capturable = True

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        (rows, width), out = x.shape, torch.empty_like(x)
        padded = next_power_of_2(width)
        kernels.rms_norm[rows,](out, x, weight, eps, width, padded, num_warps=8)
        return out

    def swiglu(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), x.shape[1] // 2)
        kernels.swiglu[len(x), cdiv(out.shape[1], 1024)](out, x, out.shape[1], 1024)
        return out

    def attention(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, norm: HeadNorm | None = None
    ) -> Tensor:
        rows, (_, kv_heads, _, dim) = len(qkv), cache.values.shape
        heads, padded = qkv.shape[1] // dim - 2 * kv_heads, max(16, next_power_of_2(dim))
        paged = (qkv, cache.keys, cache.values, batch.positions, batch.sequences, batch.tables)
        shape = (batch.tables.stride(0), heads, kv_heads, dim, padded)
        weights = (norm.query, norm.key, norm.eps) if norm else (qkv, qkv, 0.0)
        kernels.rotate_and_store[rows, heads + kv_heads](
            *paged, *shape, batch.cos, batch.sin, *weights, norm is not None, num_warps=1
        )

        group = next_power_of_2(heads // kv_heads)
        tokens = max(1, (64 if rows > len(batch.tables) else 16) // group)
        splits = max(1, min(_MAX_SPLITS, _PROGRAMS // (rows * kv_heads)))
        out = partial = sums = qkv.new_empty(rows, heads * dim)
        if splits > 1:
            partial = qkv.new_empty(rows, heads, splits, dim, dtype=torch.float32)
            sums = partial.new_empty(rows, heads, splits)
        kernels.attend[rows, kv_heads, splits](
            *paged, *shape, partial, sums, rows, splits, group, tokens, splits > 1, num_stages=2
        )
        if splits > 1:
            kernels.merge[rows * heads,](out, partial, sums, splits, dim, padded, _MAX_SPLITS)
        return out

"""Cuts a tower's work into slices, between which the scheduler thread can do something else.

`EncoderQueue` runs a tower as a greenlet on the scheduler thread, so any module can hand control
back with `pause`. The matmuls and the attention here pause before each piece of their work.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from greenlet import getcurrent
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from engine._models.layers.linear import Linear
from engine._ops.device import DeviceOps

_FLOPS_BETWEEN_PAUSES = 5_000_000_000  # This many FLOPs take some 30 ms on two cores.
_MIN_ROWS = 48


def pause(flops: float = 0) -> None:
    """Offer to end a slice, before this much work. Outside a tower's greenlet, do nothing."""
    queue_greenlet = getcurrent().parent
    if queue_greenlet is not None:
        queue_greenlet.switch(flops)


def wait_for_device() -> None:
    """Pause until all that the tower has launched has finished. Steps go on meanwhile."""
    pause(math.inf)


def _rows_between_pauses(x: Tensor, flops_per_row: int) -> int:
    """Return how many rows of `x` to compute at once.

    A large image is one long tile, so a CPU must pause within its layers. A GPU takes all rows.
    """
    if not x.is_cpu:
        return sys.maxsize
    return max(_MIN_ROWS, _FLOPS_BETWEEN_PAUSES // flops_per_row)


class SlicedLinear(nn.Module):
    """A tower's linear layer, which pauses before each chunk of rows."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self._linear = linear

    def forward(self, x: Tensor, add_to: Tensor | None = None, gelu: bool = False) -> Tensor:
        """Return the layer's output, or add it to `add_to` in place and return that."""
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        flops_per_row = 2 * self._linear.num_weights
        chunk_size = _rows_between_pauses(x, flops_per_row)
        outputs = []
        for start in range(0, len(rows), chunk_size):
            end = start + chunk_size
            pause(flops_per_row * min(chunk_size, len(rows)))
            residual = None if add_to is None else add_to[start:end]
            outputs.append(self._linear(rows[start:end], residual, gelu))
        if add_to is not None:
            return add_to
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.view(*x.shape[:-1], -1)


def sliced_sdpa(
    ops: DeviceOps,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """Compute torch's `scaled_dot_product_attention`, with a pause before each chunk of queries.

    On a CPU, self-attention with no mask runs on our own kernels, which are several times as fast.
    """
    is_self_attention = query.ndim == 4 and query.shape == key.shape == value.shape
    is_unmasked = attn_mask is None and not is_causal
    if query.is_cpu and query.dtype is ops.dtype and is_self_attention and is_unmasked:
        return _unmasked_attention(ops, query, key, value, scale)

    num_queries = query.shape[-2]
    flops_per_query = 4 * key.numel()
    chunk_size = num_queries
    if not is_causal:  # Torch's causal mask would start anew in each chunk.
        chunk_size = min(_rows_between_pauses(query, flops_per_query), num_queries)
    outputs = []
    for start in range(0, num_queries, chunk_size):
        end = start + chunk_size
        queries = query[..., start:end, :]
        mask = attn_mask
        if mask is not None and mask.shape[-2] > 1:
            mask = mask[..., start:end, :]
        pause(flops_per_query * queries.shape[-2])
        output = scaled_dot_product_attention(
            queries, key, value, mask, 0, is_causal, scale=scale, **options
        )
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-2)


def _unmasked_attention(
    ops: DeviceOps, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    """Attend within each item of [items, heads, tokens, head_dim], on a CPU."""
    num_items, num_heads, num_tokens, head_dim = query.shape
    qkv = query.new_empty(num_items, num_tokens, 3, num_heads, head_dim)
    torch.stack([heads.transpose(1, 2) for heads in (query, key, value)], dim=2, out=qkv)
    if scale is not None:
        qkv[:, :, 0] *= scale * head_dim**0.5  # The kernels divide by that root.
    output = _attend_in_slices(ops, qkv.unbind())
    return output.view(num_items, num_tokens, num_heads, head_dim).transpose(1, 2)


def _attend_in_slices(ops: DeviceOps, items: Iterable[Tensor]) -> Tensor:
    """Attend within each item, which is [tokens, 3, heads, head_dim], and join their outputs."""
    outputs = []
    for qkv in items:
        flops_per_query = 4 * qkv[:, 0].numel()
        chunk_size = _rows_between_pauses(qkv, flops_per_query)
        chunks = ops.kernels.chunked_attention(qkv, chunk_size)
        for _ in range(0, len(qkv), chunk_size):
            pause(flops_per_query * min(chunk_size, len(qkv)))
            outputs.append(next(chunks))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def cumulative_lengths(lengths: Sequence[int], pad_to: int) -> np.ndarray:
    """Return the `cu_seqlens` of `packed_attention`, with empty sequences up to `pad_to` in all.

    For example, the lengths [3, 2] padded to 4 give [0, 3, 5, 5, 5].
    """
    padding = [0] * (pad_to - len(lengths))
    return np.cumsum([0, *lengths, *padding], dtype=np.int32)


def packed_attention(ops: DeviceOps, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    """Attend within each of several adjacent sequences: in one launch on a GPU, else in slices.

    `qkv` is [rows, 3, heads, head_dim]. `cu_seqlens` has 0, and then the end of each sequence.
    """
    if not qkv.is_cpu:
        if not ops.kernels.can_capture("packed_attention"):  # Then it reads `cu_seqlens` back.
            wait_for_device()
        pause(4 * qkv[:, 0].numel() * max_seqlen)
        return ops.kernels.packed_attention(qkv, cu_seqlens, max_seqlen)

    sequences = qkv.split(cu_seqlens.diff().tolist())
    return _attend_in_slices(ops, [sequence for sequence in sequences if len(sequence)])

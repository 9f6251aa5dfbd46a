"""Cuts a tower's work into slices, between which the scheduler thread can do something else.

`EncoderQueue` runs a tower as a greenlet on the scheduler thread, so any module can hand control
back with `pause`. The matmuls and the attention here pause before each piece of their work.
"""

import math
import sys
from collections.abc import Sequence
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
        self._linear = linear.for_tower()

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


def sliced_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Run `sliced_sdpa` with the arguments and results of `transformers`' attention interface."""
    output = sliced_sdpa(query, key, value, attention_mask, scale=options.get("scaling"))
    return output.transpose(1, 2).contiguous(), None


def sliced_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Run torch's `scaled_dot_product_attention`, with a pause before each chunk of queries."""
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
        output = scaled_dot_product_attention(queries, key, value, mask, 0, is_causal, **options)
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-2)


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

    outputs = []
    for sequence in qkv.split(cu_seqlens.diff().tolist()):
        if not sequence.numel():
            continue
        query, key, value = sequence.permute(1, 2, 0, 3)[:, None]  # [1, heads, rows, head_dim]
        output, _ = sliced_attention(None, query, key, value, attention_mask=None)
        outputs.append(output[0])
    return torch.cat(outputs).flatten(1)

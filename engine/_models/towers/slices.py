"""Cuts a tower's work into slices, between which the scheduler thread can do something else."""

import math
import sys
from typing import Any

import torch
from greenlet import getcurrent
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from engine._models.layers.linear import Linear
from engine._ops.device import DeviceOps

_BETWEEN_PAUSES = 5_000_000_000  # operations: some 30 ms on two cores
_LEAST_ROWS = 48


def pause(operations: float = 0) -> None:
    """Offer to end a slice, before that much work. `EncoderQueue` runs a tower as a greenlet, so
    that any module can pause."""
    if (queue := getcurrent().parent) is not None:
        queue.switch(operations)


def wait_for_device() -> None:
    """Pause until all that the tower has launched has finished. Steps go on meanwhile."""
    pause(math.inf)


def _rows_at_once(x: Tensor, operations_each: int) -> int:
    """A large image is one long tile, so on a CPU its layers are cut up between pauses."""
    return max(_LEAST_ROWS, _BETWEEN_PAUSES // operations_each) if x.is_cpu else sys.maxsize


class SlicedLinear(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self._linear = linear.for_tower()

    def forward(self, x: Tensor, add_to: Tensor | None = None, gelu: bool = False) -> Tensor:
        rows, parts = x.reshape(-1, x.shape[-1]).contiguous(), []
        step = _rows_at_once(x, 2 * self._linear.size)
        for at in range(0, len(rows), step):
            pause(2 * self._linear.size * min(step, len(rows)))
            residual = None if add_to is None else add_to[at : at + step]
            parts.append(self._linear(rows[at : at + step], residual, gelu))
        if add_to is not None:
            return add_to
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(*x.shape[:-1], -1)


def sliced_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """For `transformers`' attention interface."""
    out = sliced_sdpa(query, key, value, attention_mask, scale=options.get("scaling"))
    return out.transpose(1, 2).contiguous(), None


def sliced_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """As torch's `scaled_dot_product_attention`."""
    rows, parts = query.shape[-2], []
    step = rows if is_causal else min(_rows_at_once(query, 4 * key.numel()), rows)
    for at in range(0, rows, step):
        some, mask = query[..., at : at + step, :], attn_mask
        if mask is not None and mask.shape[-2] > 1:
            mask = mask[..., at : at + step, :]
        pause(4 * key.numel() * some.shape[-2])
        parts.append(scaled_dot_product_attention(some, key, value, mask, 0, is_causal, **options))
    return torch.cat(parts, dim=-2) if parts[1:] else parts[0]


def packed_attention(ops: DeviceOps, qkv: Tensor, ends: Tensor, longest: int) -> Tensor:
    """As the kernel: one launch on a GPU, and in slices on a CPU."""
    if not qkv.is_cpu:
        if not ops.kernels.can_capture("packed_attention"):  # it reads `ends` back
            wait_for_device()
        pause(4 * qkv[:, 0].numel() * longest)
        return ops.kernels.packed_attention(qkv, ends, longest)
    items = [item.permute(1, 2, 0, 3)[:, None] for item in qkv.split(ends.diff().tolist())]
    parts = [sliced_attention(None, q, k, v, None)[0][0] for q, k, v in items if q.numel()]
    return torch.cat(parts).flatten(1)

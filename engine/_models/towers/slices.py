"""Cuts a tower's work into slices, between which the scheduler thread can do something else."""

import sys
from typing import Any

import torch
from greenlet import getcurrent
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from engine._models.layers.linear import Linear
from engine._ops.reference import Ops

_BETWEEN_PAUSES = 5_000_000_000  # operations: some 30 ms on two cores
_LEAST_ROWS = 48


def pause(operations: float = 0) -> None:
    """Offer to end a slice, before that much work. `EncoderQueue` runs a tower as a greenlet, so
    that any module can pause."""
    if (queue := getcurrent().parent) is not None:
        queue.switch(operations)


def _rows_at_once(x: Tensor, operations_each: int) -> int:
    """A large picture is one long tile, so on a CPU its layers are cut up between pauses."""
    return max(_LEAST_ROWS, _BETWEEN_PAUSES // operations_each) if x.is_cpu else sys.maxsize


class SlicedLinear(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self._linear = linear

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
    """For `transformers`' attention interface: unmasked, or with one mask for all queries."""
    parts = []
    for some in query.split(min(_rows_at_once(query, 4 * key.numel()), query.shape[2]), dim=2):
        pause(4 * key.numel() * some.shape[2])
        scale = options.get("scaling")
        parts.append(scaled_dot_product_attention(some, key, value, attention_mask, scale=scale))
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1), None


def packed_attention(ops: Ops, qkv: Tensor, ends: Tensor, longest: int) -> Tensor:
    """As the op: one launch on a GPU, and in slices on a CPU."""
    if not qkv.is_cpu:
        pause(4 * qkv[:, 0].numel() * longest)
        return ops.packed_attention(qkv, ends, longest)
    items = [item.permute(1, 2, 0, 3)[:, None] for item in qkv.split(ends.diff().tolist())]
    parts = [sliced_attention(None, q, k, v, None)[0][0] for q, k, v in items if q.numel()]
    return torch.cat(parts).flatten(1)

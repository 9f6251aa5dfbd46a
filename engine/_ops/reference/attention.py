"""Attention in plain torch: over the paged cache a sequence at a time, and within a tower."""

import torch
from torch import Tensor
from torch.nn import functional

from engine._ops.operands import Batch, HeadNorm, LayerCache
from engine._ops.paging import BLOCK_SIZE, blocks_for
from engine._ops.quantised_matrix import FP8, as_bytes

_MAX_SCORES = 1 << 25  # At most this many attention scores are in memory at once.


def dense_attention(qkv: Tensor, num_items: int, num_heads: int) -> Tensor:
    """Compute `Kernels.dense_attention`."""
    by_item = qkv.view(num_items, len(qkv) // num_items, 3, num_heads, -1)
    q, k, v = by_item.permute(2, 0, 3, 1, 4)
    out = functional.scaled_dot_product_attention(q, k, v)
    return out.transpose(1, 2).reshape(len(qkv), -1)


def apply_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    second_cos: Tensor | None = None,
    second_sin: Tensor | None = None,
) -> Tensor:
    """Rotate the first `half` values of each head against the next `half`, and keep the rest."""
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    rotated_a = a * cos[:, None] - b * sin[:, None]
    if second_cos is not None and second_sin is not None:
        cos = second_cos
        sin = second_sin
    rotated_b = b * cos[:, None] + a * sin[:, None]
    return torch.cat([rotated_a, rotated_b, rest], dim=-1).to(x.dtype)


def paged_attention(
    qkv: Tensor, cache: LayerCache, batch: Batch, norm: HeadNorm | None, gated: bool
) -> Tensor:
    """Compute `Kernels.attention`."""
    num_heads, num_new_kv_heads = cache.count_heads(qkv.shape[1], gated)
    head_dim = cache.values.shape[-1]
    tables = batch.tables[:, cache.part :: cache.parts]
    # The heads are prepared in fp32, so that they are rounded only once, as in the other kernels.
    heads = qkv.float().unflatten(1, (-1, head_dim))
    num_gates = num_heads if gated else 0
    q, k, v, gate = heads.split([num_heads, num_new_kv_heads, num_new_kv_heads, num_gates], 1)
    angles = (batch.cos, batch.sin, batch.second_cos, batch.second_sin)
    rotates_first = norm is not None and norm.after_rope
    if rotates_first:
        q = apply_rope(q, *angles)
        k = apply_rope(k, *angles)
    if norm is not None:
        q = functional.rms_norm(q, [head_dim], norm.query.float(), norm.eps)
        k = functional.rms_norm(k, [head_dim], norm.key.float(), norm.eps)
        if norm.values:
            v = functional.rms_norm(v, [head_dim], None, norm.eps)
    if batch.query_scale is not None:
        q = q * batch.query_scale[:, None, None]
    if not rotates_first:
        q = apply_rope(q, *angles)
        k = apply_rope(k, *angles)
    q = q.to(qkv.dtype)

    if not cache.borrowed:
        blocks = tables[batch.sequences, batch.positions // BLOCK_SIZE]
        slots = batch.positions % BLOCK_SIZE
        as_bytes(cache.keys)[blocks, :, :, slots] = _to_cache_dtype(k, cache.values.dtype)
        as_bytes(cache.values)[blocks, :, slots] = _to_cache_dtype(v, cache.values.dtype)

    out = _attend_by_sequence(q, cache, tables, batch)
    return out.mul_(gate.flatten(1).sigmoid()) if gated else out


def _to_cache_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is FP8:
        # FP8 has no infinity, so torch would turn a value that is too large into NaN.
        x = x.nan_to_num().clamp(torch.finfo(FP8).min, torch.finfo(FP8).max)
    return as_bytes(x.to(dtype))


def _attend_by_sequence(q: Tensor, cache: LayerCache, tables: Tensor, batch: Batch) -> Tensor:
    """Gather each sequence's keys and values from its blocks, and attend to them."""
    first_visible = batch.positions * 0 if batch.first_visible is None else batch.first_visible
    last_visible = batch.positions if batch.last_visible is None else batch.last_visible
    sequences, row_counts = batch.sequences.unique_consecutive(return_counts=True)
    outputs = []
    start = 0
    for table, num_rows in zip(tables[sequences], row_counts.tolist(), strict=True):
        rows = slice(start, start + num_rows)
        start += num_rows
        length = int(last_visible[rows][-1]) + 1
        blocks = table[: blocks_for(length)]
        positions = torch.arange(length, device=q.device)
        keys = as_bytes(cache.keys)[blocks].view(cache.keys.dtype).to(q.dtype)
        values = as_bytes(cache.values)[blocks].view(cache.values.dtype).to(q.dtype)
        # Both become [1, kv_heads, length, head_dim].
        keys = keys.permute(1, 0, 3, 2).flatten(1, 2)[None, :, :length]
        values = values.transpose(0, 1).flatten(1, 2)[None, :, :length]
        visible = (first_visible[rows, None] <= positions) & (positions <= last_visible[rows, None])
        if batch.gaps is not None:
            visible &= (positions < batch.gaps[rows, :1]) | (batch.gaps[rows, 1:] <= positions)
        output = _attend(q[rows].transpose(0, 1)[None], keys, values, visible, batch.cap)
        outputs.append(output[0].transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, cap: float) -> Tensor:
    """Attend in chunks of queries, so that the memory grows no faster than the context.

    Some versions of torch keep every score in fp32 when a mask meets grouped KV heads.
    """
    scores_per_row = queries.shape[1] * keys.shape[2]
    num_rows = max(1, _MAX_SCORES // scores_per_row)
    chunks = zip(queries.split(num_rows, dim=2), visible.split(num_rows), strict=True)
    outputs = [_attend_chunk(chunk, keys, values, mask, cap) for chunk, mask in chunks]
    return torch.cat(outputs, dim=2)


def _attend_chunk(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, cap: float
) -> Tensor:
    if not cap:
        return functional.scaled_dot_product_attention(
            queries, keys, values, visible, enable_gqa=True
        )
    grouped: Tensor = queries.unflatten(1, (keys.shape[1], -1)).float()
    scores = grouped @ keys[:, :, None].mT.float() * keys.shape[-1] ** -0.5
    scores = cap * (scores / cap).tanh()
    weights: Tensor = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return (weights @ values[:, :, None].float()).flatten(1, 2).to(values.dtype)

"""Launches attention over the paged cache: on the tiles of decodes, and on those of prefills."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from engine._ops.cuda import attention_kernels as kernels
from engine._ops.cuda.attention_plan import MOST_SPLITS, WorkItems, plan_attention
from engine._ops.cuda.products import LEAST_FP8_GPU
from engine._ops.narrow import as_bytes
from engine._ops.operands import Batch, HeadNorm, LayerCache


class TileShape(NamedTuple):
    lanes: int  # tokens times the query heads of one KV head
    span: int  # keys in one turn of the loop
    warps: int
    stages: int

    def shared_bytes(self, dim: int, itemsize: int) -> int:
        """At most the queries, each stage's keys and values, and the scores."""
        return itemsize * (
            dim * (self.lanes + 2 * self.span * self.stages) + self.lanes * self.span
        )


# Best first, as an earlier kernel's times on an H200 ranked them. A shape that is right in the
# interpreter can still end the CUDA context, so try new ones in `python -m bench gpu` first.
_PROMPTS = (TileShape(128, 64, 4, 2), TileShape(64, 64, 4, 2))
_PROMPTS_OF_WIDE_HEADS = (TileShape(128, 64, 8, 2), TileShape(64, 32, 4, 3))
_SMALLEST_PROMPT = TileShape(32, 32, 4, 2)
_STREAMS = (TileShape(16, 64, 4, 2), TileShape(16, 32, 4, 2))
_HOPPER_SHARED_BYTES = 227 << 10


def tile_shapes(dim: int, itemsize: int, shared_bytes: int) -> tuple[TileShape, TileShape]:
    """For streams and for prompts, within a device's shared memory."""

    def fitting(*shapes: TileShape) -> TileShape:
        fits = (each for each in shapes if each.shared_bytes(dim, itemsize) <= shared_bytes)
        return next(fits, shapes[-1])

    larger = () if itemsize > 2 else _PROMPTS if dim <= 128 else _PROMPTS_OF_WIDE_HEADS
    first = shared_bytes < _HOPPER_SHARED_BYTES  # on older GPUs, 128 lanes spill their registers
    return fitting(*_STREAMS), fitting(*larger[first:], _SMALLEST_PROMPT)


def _tables(batch: Batch, cache: LayerCache) -> Tensor:
    """The layer's own columns, side by side."""
    if cache.parts == 1:
        return batch.tables
    if "parts" not in batch.tiles:
        parts = batch.tables.unflatten(1, (-1, cache.parts))
        batch.tiles["parts"] = parts.permute(2, 0, 1).contiguous()
    tables: Tensor = batch.tiles["parts"][cache.part]
    return tables


def attention(
    qkv: Tensor,
    cache: LayerCache,
    batch: Batch,
    norm: HeadNorm | None,
    gated: bool,
    shapes: tuple[TileShape, TileShape],
    capability: int,
    checking: bool = False,
) -> Tensor:
    (rows, width), (_, kv_heads, _, dim) = qkv.shape, cache.values.shape
    own, padded = 0 if cache.borrowed else kv_heads, max(16, next_power_of_2(dim))
    heads, tables = (width // dim - 2 * own) // (1 + gated), _tables(batch, cache)
    keys, values = as_bytes(cache.keys), as_bytes(cache.values)
    paged = (qkv, keys, values, batch.sequences, tables, tables.stride(0))
    shared = (*paged, heads, kv_heads, dim, padded, cache.values.stride(0), width)
    # What a kernel does not read is given any tensor.
    scale = batch.cos if batch.query_scale is None else batch.query_scale
    weights = (norm.query, norm.key, norm.eps) if norm else (qkv, qkv, 0.0)
    rope = (batch.positions, batch.cos, batch.sin, scale, *weights, batch.cos.shape[1])
    options = (batch.query_scale is not None, norm is not None, bool(norm and norm.values))
    kernels.rotate_and_store[rows, heads + own](*shared, *rope, *options, num_warps=1)

    last = batch.positions if batch.last_visible is None else batch.last_visible
    first = last if batch.first_visible is None else batch.first_visible
    bounded, native = batch.first_visible is not None, capability >= LEAST_FP8_GPU
    given = (*shared, first, last, bounded, gated, batch.cap, native)
    group, out = heads // kv_heads, qkv.new_empty(rows, heads * dim)
    stream, prompt = (s._replace(lanes=max(s.lanes, next_power_of_2(group))) for s in shapes)
    prefill_tokens = prompt.lanes // group
    key = prefill_tokens, kv_heads, checking
    if key not in batch.tiles:
        batch.tiles[key] = plan_attention(batch, prefill_tokens, kv_heads, checking)
    plan = batch.tiles[key]

    def launch(work: WorkItems, shape: TileShape, tokens: int) -> None:
        partials = qkv.new_empty(work.slots, tokens, heads, dim, dtype=torch.float32)
        log_sums = partials.new_empty(work.slots, tokens, heads)
        tensors = (out, partials, log_sums, work.items, plan.ends)
        kernels.attend[kv_heads, len(work.items)](
            *given,
            *tensors,
            tokens,
            shape.lanes,
            shape.span,
            num_warps=shape.warps,
            num_stages=shape.stages,
        )
        kernels.merge[len(work.merges), heads](
            *tensors, work.merges, tokens, heads, dim, padded, MOST_SPLITS
        )

    launch(plan.decodes, stream, 1)
    if plan.prefills is not None:
        launch(plan.prefills, prompt, prefill_tokens)
    return out

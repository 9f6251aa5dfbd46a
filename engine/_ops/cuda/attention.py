"""Cuts a step into tiles of streams and of prompts, and launches attention on each kind."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from engine._ops.cuda import attention_kernels as kernels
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


# Best first. Each has run on an H200: a shape that is right in the interpreter can still end the
# CUDA context, so try new ones in `python -m bench gpu` first.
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


def _splits(programs: int) -> int:
    """Shares of each context, so that a few streams still fill the device."""
    return 32 if programs <= 16 else 8 if programs <= 256 else 1


def _tiles(batch: Batch, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first row of each stream and of each tile of a prompt, and where rows' sequences end.

    Their lengths depend on the size of the batch alone, with -1 for a tile that is not needed.
    """
    sequences, most = batch.sequences.contiguous(), len(batch.tables)
    rows = torch.arange(len(sequences), dtype=torch.int32, device=sequences.device)
    if len(rows) <= most:
        return rows, rows[:0], rows + 1
    starts = torch.searchsorted(sequences, sequences, out_int32=True)
    ends = torch.searchsorted(sequences, sequences, out_int32=True, right=True)
    alone = ends - starts == 1
    leads = ~alone & ((rows - starts) % tokens == 0)
    # Last first, so that the tile with the longest context is not left to run by itself.
    prompts = torch.where(leads, rows, -1).topk(min(len(rows), len(rows) // tokens + most)).values
    return torch.where(alone, rows, -1).topk(most).values, prompts, ends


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
    if (tokens := prompt.lanes // group) not in batch.tiles:
        batch.tiles[tokens] = _tiles(batch, tokens)
    streams, prompts, ends = batch.tiles[tokens]

    def launch(firsts: Tensor, shape: TileShape, splits: int, *into: Tensor) -> None:
        sizes = (shape.lanes, shape.span, splits)
        kernels.attend[kv_heads, len(firsts), splits](
            *given, *into, firsts, ends, *sizes, num_warps=shape.warps, num_stages=shape.stages
        )

    if (splits := _splits(len(streams) * kv_heads)) == 1:
        launch(streams, stream, 1, out, out)
    else:
        shares = qkv.new_empty(len(streams), heads, splits, dim, dtype=torch.float32)
        sums = shares.new_empty(shares.shape[:3])
        launch(streams, stream, splits, shares, sums)
        kernels.merge[len(streams), heads](out, shares, sums, streams, heads, dim, padded, splits)
    if len(prompts):
        launch(prompts, prompt, 1, out, out)
    return out

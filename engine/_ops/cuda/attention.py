"""Launches attention over the paged cache: on the tiles of decodes, and on those of prefills."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from engine._ops.cuda import attention_kernels as kernels
from engine._ops.cuda.attention_plan import MAX_SPLITS, WorkItems, plan_attention
from engine._ops.cuda.quantised_matmul import MIN_FP8_CAPABILITY
from engine._ops.operands import Batch, HeadNorm, LayerCache
from engine._ops.quantised_matrix import as_bytes


class TileShape(NamedTuple):
    """The sizes and launch options of one program of the attention kernel."""

    lanes: int  # There is a lane for each token and each query head of one KV head.
    span: int  # One iteration of the loop reads this many keys.
    warps: int
    stages: int

    def shared_bytes(self, dim: int, itemsize: int) -> int:
        """Return an upper bound on the shared memory that a program takes."""
        queries = self.lanes * dim
        keys_and_values = 2 * self.span * dim * self.stages
        scores = self.lanes * self.span
        return itemsize * (queries + keys_and_values + scores)


# The best come first, as an earlier kernel's times on an H200 ranked them. A shape that is right in
# the interpreter can still end the CUDA context, so try new ones in `python -m bench gpu` first.
_PREFILL_SHAPES = (
    TileShape(lanes=128, span=64, warps=4, stages=2),
    TileShape(lanes=64, span=64, warps=4, stages=2),
)
_LARGE_HEAD_PREFILL_SHAPES = (
    TileShape(lanes=128, span=64, warps=8, stages=2),
    TileShape(lanes=64, span=32, warps=4, stages=3),
)
_SMALLEST_PREFILL_SHAPE = TileShape(lanes=32, span=32, warps=4, stages=2)
_DECODE_SHAPES = (
    TileShape(lanes=16, span=64, warps=4, stages=2),
    TileShape(lanes=16, span=32, warps=4, stages=2),
)
_HOPPER_SHARED_BYTES = 227 << 10


def tile_shapes(dim: int, itemsize: int, shared_bytes: int) -> tuple[TileShape, TileShape]:
    """Return the best shapes for decodes and for prefills that fit a device's shared memory."""

    def first_that_fits(*shapes: TileShape) -> TileShape:
        for shape in shapes:
            if shape.shared_bytes(dim, itemsize) <= shared_bytes:
                return shape
        return shapes[-1]

    prefill_shapes: tuple[TileShape, ...] = ()
    if itemsize <= 2:
        prefill_shapes = _PREFILL_SHAPES if dim <= 128 else _LARGE_HEAD_PREFILL_SHAPES
    if shared_bytes < _HOPPER_SHARED_BYTES:
        prefill_shapes = prefill_shapes[1:]  # On older GPUs, 128 lanes spill their registers.
    decode_shape = first_that_fits(*_DECODE_SHAPES)
    prefill_shape = first_that_fits(*prefill_shapes, _SMALLEST_PREFILL_SHAPE)
    return decode_shape, prefill_shape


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
    """Compute `Kernels.attention`, with the `shapes` of decodes' tiles and of prefills'."""
    num_rows, width = qkv.shape
    _, num_kv_heads, _, head_dim = cache.values.shape
    num_heads, num_new_kv_heads = cache.count_heads(width, gated)
    padded_dim = max(16, next_power_of_2(head_dim))
    tables = _layer_tables(batch, cache)
    layer_arguments = {
        "qkv": qkv,
        "keys": as_bytes(cache.keys),
        "values": as_bytes(cache.values),
        "sequences": batch.sequences,
        "tables": tables,
        "table_stride": tables.stride(0),
        "HEADS": num_heads,
        "KV_HEADS": num_kv_heads,
        "DIM": head_dim,
        "PADDED": padded_dim,
        "STRIDE": cache.values.stride(0),
        "WIDTH": width,
    }
    _rotate_and_store(qkv, num_heads + num_new_kv_heads, batch, norm, layer_arguments)

    out = qkv.new_empty(num_rows, num_heads * head_dim)
    # A tile must hold at least one token, with all the query heads of a KV head.
    group_size = num_heads // num_kv_heads
    min_lanes = next_power_of_2(group_size)
    decode_shape, prefill_shape = shapes
    prefill_tokens = max(prefill_shape.lanes, min_lanes) // group_size
    plan_key = (prefill_tokens, num_kv_heads, checking)
    if plan_key not in batch.plans:
        batch.plans[plan_key] = plan_attention(batch, prefill_tokens, num_kv_heads, checking)
    plan = batch.plans[plan_key]
    last_visible = batch.positions if batch.last_visible is None else batch.last_visible

    def launch(work: WorkItems, shape: TileShape, tile_tokens: int) -> None:
        partials = qkv.new_empty(work.slots, tile_tokens, num_heads, head_dim, dtype=torch.float32)
        log_sums = partials.new_empty(work.slots, tile_tokens, num_heads)
        kernels.attend[num_kv_heads, len(work.items)](
            **layer_arguments,
            first_visible=last_visible if batch.first_visible is None else batch.first_visible,
            last_visible=last_visible,
            BOUNDED=batch.first_visible is not None,
            gaps=last_visible if batch.gaps is None else batch.gaps,
            GAPPED=batch.gaps is not None,
            GATED=gated,
            CAP=batch.cap,
            NATIVE=capability >= MIN_FP8_CAPABILITY,
            out=out,
            partials=partials,
            log_sums=log_sums,
            items=work.items,
            ends=plan.ends,
            TOKENS=tile_tokens,
            LANES=max(shape.lanes, min_lanes),
            SPAN=shape.span,
            num_warps=shape.warps,
            num_stages=shape.stages,
        )
        kernels.merge[len(work.merges), num_heads](
            out,
            partials,
            log_sums,
            work.items,
            plan.ends,
            work.merges,
            TOKENS=tile_tokens,
            HEADS=num_heads,
            DIM=head_dim,
            PADDED=padded_dim,
            MAX_SPLITS=MAX_SPLITS,
        )

    launch(plan.decodes, decode_shape, tile_tokens=1)
    if plan.prefills is not None:
        launch(plan.prefills, prefill_shape, prefill_tokens)
    return out


def _rotate_and_store(
    qkv: Tensor,
    num_rotated_heads: int,
    batch: Batch,
    norm: HeadNorm | None,
    layer_arguments: dict[str, Any],
) -> None:
    """Rotate the queries in place, and write the new keys and values to the cache."""
    # Any tensor stands in for an operand that the kernel does not read.
    kernels.rotate_and_store[len(qkv), num_rotated_heads](
        **layer_arguments,
        positions=batch.positions,
        cos=batch.cos,
        sin=batch.sin,
        second_cos=batch.cos if batch.second_cos is None else batch.second_cos,
        second_sin=batch.sin if batch.second_sin is None else batch.second_sin,
        query_scale=batch.cos if batch.query_scale is None else batch.query_scale,
        query_norm=norm.query if norm else qkv,
        key_norm=norm.key if norm else qkv,
        eps=norm.eps if norm else 0.0,
        HALF=batch.cos.shape[1],
        SCALED=batch.query_scale is not None,
        SECOND_ANGLES=batch.second_cos is not None,
        NORM_BEFORE=bool(norm and not norm.after_rope),
        NORM_AFTER=bool(norm and norm.after_rope),
        VALUE_NORM=bool(norm and norm.values),
        num_warps=1,
    )


def _layer_tables(batch: Batch, cache: LayerCache) -> Tensor:
    """Return the columns of the block tables that belong to this layer, side by side."""
    if cache.parts == 1:
        return batch.tables
    if "parts" not in batch.plans:
        by_part = batch.tables.unflatten(1, (-1, cache.parts))
        batch.plans["parts"] = by_part.permute(2, 0, 1).contiguous()
    tables: Tensor = batch.plans["parts"][cache.part]
    return tables

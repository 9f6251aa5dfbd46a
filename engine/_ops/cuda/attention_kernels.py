"""Triton kernels for causal attention over the paged cache."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from engine._ops import paging

BLOCK = constexpr(paging.BLOCK)
# These change from step to step. Triton would compile anew for each alignment or value of 1.
_VARYING = ["positions", "sequences", "tables", "table_stride"]


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_VARYING)
def rotate_and_store(
    qkv: tensor,
    keys: tensor,
    values: tensor,
    positions: tensor,
    sequences: tensor,
    tables: tensor,
    table_stride: int,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    DIM: constexpr,
    PADDED: constexpr,
    STRIDE: constexpr,
    cos: tensor,
    sin: tensor,
    query_norm: tensor,
    key_norm: tensor,
    eps: float,
    NORM: constexpr,
) -> None:
    """One head of one token. A query is turned in place; a key is stored, with its value."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    half = tl.arange(0, PADDED // 2)
    inside = half < DIM // 2
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + half
    a = tl.load(source, inside, 0).to(tl.float32)
    b = tl.load(source + DIM // 2, inside, 0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(a * a + b * b) / DIM + eps)
        weight = query_norm if head < HEADS else key_norm
        a *= scale * tl.load(weight + half, inside, 0)
        b *= scale * tl.load(weight + DIM // 2 + half, inside, 0)
    c = tl.load(cos + row * (DIM // 2) + half, inside, 0)
    s = tl.load(sin + row * (DIM // 2) + half, inside, 0)
    target = source
    if head >= HEADS:
        position = tl.load(positions + row)
        block = tl.load(tables + tl.load(sequences + row) * table_stride + position // BLOCK)
        at = block.to(tl.int64) * STRIDE + ((head - HEADS) * BLOCK + position % BLOCK) * DIM + half
        for side in tl.static_range(2):
            value = tl.load(source + KV_HEADS * DIM + side * (DIM // 2), inside)
            tl.store(values + at + side * (DIM // 2), value, inside)
        target = keys + at
    tl.debug_barrier()  # threads may hold copies of a short head, and all must have read it
    tl.store(target, a * c - b * s, inside)
    tl.store(target + DIM // 2, b * c + a * s, inside)


@triton.jit
def _blend_keys(
    top: tensor,
    total: tensor,
    blend: tensor,
    queries: tensor,
    position: tensor,
    keys: tensor,
    values: tensor,
    table: tensor,
    begin: tensor,
    end: tensor,
    STRIDE: constexpr,
    DIM: constexpr,
    PADDED: constexpr,
    SPAN: constexpr,
    MASKED: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Takes the keys from `begin` to `end` into a running softmax, in base 2."""
    dims, scale = tl.arange(0, PADDED), DIM**-0.5 * 1.4426950409
    for start in range(begin, end, SPAN):
        seen = start + tl.arange(0, SPAN)
        if MASKED:
            block = tl.load(table + seen // BLOCK, seen < end, 0)
        else:
            block = tl.load(table + seen // BLOCK)
        slots = block.to(tl.int64) * STRIDE + seen % BLOCK * DIM
        where = slots[:, None] + dims[None, :]
        if MASKED or DIM < PADDED:
            written = (seen < end)[:, None]
            if DIM < PADDED:
                written &= (dims < DIM)[None, :]
            key, value = tl.load(keys + where, written, 0), tl.load(values + where, written, 0)
        else:
            key, value = tl.load(keys + where), tl.load(values + where)
        scores = tl.dot(queries, key.T, input_precision="ieee")
        if MASKED:
            scores = tl.where(seen[None, :] <= position[:, None], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
        blend *= fade[:, None]
        blend = tl.dot(weights.to(value.dtype), value, blend, input_precision="ieee")
        top, total = higher, total * fade + tl.sum(weights, 1)
    return top, total, blend


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_VARYING)
def attend(
    qkv: tensor,
    keys: tensor,
    values: tensor,
    positions: tensor,
    sequences: tensor,
    tables: tensor,
    table_stride: int,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    DIM: constexpr,
    PADDED: constexpr,
    STRIDE: constexpr,
    out: tensor,
    log_sums: tensor,
    firsts: tensor,
    ends: tensor,
    LANES: constexpr,
    SPAN: constexpr,
    SPLITS: constexpr,
) -> None:
    """One tile: neighbouring tokens of a sequence, with the query heads of one KV head.

    `firsts` has each tile's first row, or -1, and `ends` the row after each row's sequence. Tiles
    of one token may be split: `out` and `log_sums` then get a share of the context for `merge`.
    """
    kv_head, tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first = tl.load(firsts + tile)
    if first < 0:
        return
    GROUP: constexpr = HEADS // KV_HEADS
    count = tl.minimum(tl.load(ends + first) - first, LANES // GROUP)
    lanes, dims = tl.arange(0, LANES), tl.arange(0, PADDED)
    row, head = first + tl.minimum(lanes // GROUP, count - 1), kv_head * GROUP + lanes % GROUP
    position, live = tl.load(positions + row), lanes // GROUP < count
    source = qkv + ((row.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None]
    stored = live[:, None]
    if DIM < PADDED:
        queries = tl.load(source + dims[None, :], (dims < DIM)[None, :], 0)
        stored &= (dims < DIM)[None, :]
    else:
        queries = tl.load(source + dims[None, :])
    table = tables + tl.load(sequences + first) * table_stride
    keys, values = keys + kv_head * BLOCK * DIM, values + kv_head * BLOCK * DIM

    length = tl.max(position) + 1
    share = tl.cdiv(tl.cdiv(length, SPAN), SPLITS) * SPAN
    begin = split * share
    end = tl.minimum(length, begin + share)
    top = tl.full([LANES], -1e30, tl.float32)  # finite, so an empty share gives no NaN
    total, blend = tl.zeros([LANES], tl.float32), tl.zeros([LANES, PADDED], tl.float32)
    if LANES > 16:  # keys that every row sees need no mask
        clear = tl.maximum(begin, tl.minimum(end, tl.min(position) + 1) // SPAN * SPAN)
        top, total, blend = _blend_keys(
            top, total, blend, queries, position, keys, values, table, begin, clear,
            STRIDE, DIM, PADDED, SPAN, False,
        )  # fmt: skip
        begin = clear
    top, total, blend = _blend_keys(
        top, total, blend, queries, position, keys, values, table, begin, end,
        STRIDE, DIM, PADDED, SPAN, True,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    if SPLITS == 1:
        place = row.to(tl.int64) * HEADS + head
    else:
        place = (tile * HEADS + head) * SPLITS + split
        tl.store(log_sums + place, top + tl.log2(total), live)
    tl.store(out + place[:, None] * DIM + dims[None, :], blend / total[:, None], stored)


@triton.jit
def merge(
    out: tensor,
    shares: tensor,
    log_sums: tensor,
    firsts: tensor,
    HEADS: constexpr,
    DIM: constexpr,
    PADDED: constexpr,
    SPLITS: constexpr,
) -> None:
    """Joins the shares of one head of one token, each by its part of the softmax."""
    tile, head = tl.program_id(0), tl.program_id(1)
    row = tl.load(firsts + tile)
    if row < 0:
        return
    place, dims = (tile * HEADS + head) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED)
    logs = tl.load(log_sums + place)
    weights = tl.exp2(logs - tl.max(logs))
    blends = tl.load(shares + place[:, None] * DIM + dims[None, :], (dims < DIM)[None, :], 0)
    joined = tl.sum(blends * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (row.to(tl.int64) * HEADS + head) * DIM + dims, joined, dims < DIM)

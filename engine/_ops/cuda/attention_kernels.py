"""Triton kernels for attention over the paged cache. A cache of bytes holds FP8."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from engine._ops import paging
from engine._ops.cuda.narrow_kernels import from_fp8, to_fp8

BLOCK = constexpr(paging.BLOCK_SIZE)
ITEM = constexpr(3)  # values in a row of `WorkItems.items`
MERGED_AT_ONCE = constexpr(16)  # splits; more would spill the registers for wide heads
# These change from step to step. Triton would compile anew for each alignment or value of 1.
_VARYING = ["sequences", "tables", "table_stride"]
_STORING = [*_VARYING, "positions"]
_VISIBLE = [*_VARYING, "first_visible", "last_visible"]


@triton.jit
def _store(target: tensor, x: tensor, mask: tensor) -> None:
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, to_fp8(x, 0), mask)
    else:
        tl.store(target, x, mask)


@triton.jit(do_not_specialize=_STORING, do_not_specialize_on_alignment=_STORING)
def rotate_and_store(
    qkv: tensor,
    keys: tensor,
    values: tensor,
    sequences: tensor,
    tables: tensor,
    table_stride: int,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    DIM: constexpr,
    PADDED: constexpr,
    STRIDE: constexpr,
    WIDTH: constexpr,
    positions: tensor,
    cos: tensor,
    sin: tensor,
    query_scale: tensor,
    query_norm: tensor,
    key_norm: tensor,
    eps: float,
    HALF: constexpr,
    SCALED: constexpr,
    NORM: constexpr,
    VALUE_NORM: constexpr,
) -> None:
    """One head of one token. A query is turned in place; a key is stored, with its value.

    Rope turns the first `HALF` values against the next `HALF`, and leaves the rest.
    """
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    half, dims = tl.arange(0, PADDED // 2), tl.arange(0, PADDED)
    turned, rest = half < HALF, (dims >= 2 * HALF) & (dims < DIM)
    source = qkv + row * WIDTH + head * DIM
    a = tl.load(source + half, turned, 0).to(tl.float32)
    b = tl.load(source + HALF + half, turned, 0).to(tl.float32)
    whole = tl.load(source + dims, dims < DIM, 0).to(tl.float32)
    scale = tl.full([], 1, tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(whole * whole) / DIM + eps)
        weight = query_norm if head < HEADS else key_norm
        a *= tl.load(weight + half, turned, 0)
        b *= tl.load(weight + HALF + half, turned, 0)
        whole *= tl.load(weight + dims, rest, 0)
    if SCALED:
        scale *= tl.load(query_scale + row, head < HEADS, 1)
    c = tl.load(cos + row * HALF + half, turned, 0) * scale
    s = tl.load(sin + row * HALF + half, turned, 0) * scale
    a, b, whole = a * c - b * s, b * c + a * s, whole * scale
    tl.debug_barrier()  # threads may hold copies of a short head, and all must have read it
    if head < HEADS:
        tl.store(source + half, a, turned)
        tl.store(source + HALF + half, b, turned)
        if 2 * HALF < DIM:
            tl.store(source + dims, whole, rest)
    else:
        position = tl.load(positions + row)
        table = tables + tl.load(sequences + row) * table_stride
        block = tl.load(table + position // BLOCK)
        at = block.to(tl.int64) * STRIDE + ((head - HEADS) * BLOCK + position % BLOCK) * DIM
        value = tl.load(source + KV_HEADS * DIM + dims, dims < DIM, 0).to(tl.float32)
        if VALUE_NORM:
            value *= tl.rsqrt(tl.sum(value * value) / DIM + eps)
        _store(values + at + dims, value, dims < DIM)
        _store(keys + at + half, a, turned)
        _store(keys + at + HALF + half, b, turned)
        if 2 * HALF < DIM:
            _store(keys + at + dims, whole, rest)


@triton.jit
def _blend_keys(
    top: tensor,
    total: tensor,
    blend: tensor,
    queries: tensor,
    oldest: tensor,
    newest: tensor,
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
    BOUNDED: constexpr,
    CAP: constexpr,
    NATIVE: constexpr,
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
        if keys.dtype.element_ty == tl.uint8:
            key = from_fp8(key, queries.dtype, NATIVE)
            value = from_fp8(value, queries.dtype, NATIVE)
        scores = tl.dot(queries, key.T, input_precision="ieee")
        if CAP > 0:  # as tanh(y) is 2 sigmoid(2y) - 1
            scores = (2 * tl.sigmoid(scores * (2 * DIM**-0.5 / CAP)) - 1) * (CAP * DIM**0.5)
        if MASKED:
            visible = seen[None, :] <= newest[:, None]
            if BOUNDED:
                visible &= seen[None, :] >= oldest[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
        blend *= fade[:, None]
        blend = tl.dot(weights.to(value.dtype), value, blend, input_precision="ieee")
        top, total = higher, total * fade + tl.sum(weights, 1)
    return top, total, blend


@triton.jit(do_not_specialize=_VISIBLE, do_not_specialize_on_alignment=_VISIBLE)
def attend(
    qkv: tensor,
    keys: tensor,
    values: tensor,
    sequences: tensor,
    tables: tensor,
    table_stride: int,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    DIM: constexpr,
    PADDED: constexpr,
    STRIDE: constexpr,
    WIDTH: constexpr,
    first_visible: tensor,
    last_visible: tensor,
    BOUNDED: constexpr,
    GATED: constexpr,
    CAP: constexpr,
    NATIVE: constexpr,
    out: tensor,
    partials: tensor,
    log_sums: tensor,
    items: tensor,
    ends: tensor,
    TOKENS: constexpr,
    LANES: constexpr,
    SPAN: constexpr,
) -> None:
    """Attend for one work item: up to `TOKENS` neighbouring tokens of a sequence, with the query
    heads of one KV head, over one split of their context.

    `items` and `ends` are those of an `AttentionPlan`. A whole tile writes to `out`. A split one
    writes to its slot of `partials` and `log_sums`, for `merge`. `first_visible` is read only if
    `BOUNDED`.
    """
    kv_head, item = tl.program_id(0), tl.program_id(1)
    first = tl.load(items + item * ITEM)
    if first < 0:
        return
    split = tl.load(items + item * ITEM + 1)
    splits = tl.load(items + item * ITEM + 2)
    GROUP: constexpr = HEADS // KV_HEADS
    count = tl.minimum(tl.load(ends + first) - first, TOKENS)
    lanes, dims = tl.arange(0, LANES), tl.arange(0, PADDED)
    row, head = first + tl.minimum(lanes // GROUP, count - 1), kv_head * GROUP + lanes % GROUP
    newest, live = tl.load(last_visible + row), lanes // GROUP < count
    source = qkv + (row.to(tl.int64) * WIDTH + head * DIM)[:, None]
    stored = live[:, None]
    if DIM < PADDED:
        queries = tl.load(source + dims[None, :], (dims < DIM)[None, :], 0)
        stored &= (dims < DIM)[None, :]
    else:
        queries = tl.load(source + dims[None, :])
    table = tables + tl.load(sequences + first) * table_stride
    keys, values = keys + kv_head * BLOCK * DIM, values + kv_head * BLOCK * DIM

    oldest, begin, length = newest, 0, tl.max(newest) + 1
    if BOUNDED:
        oldest = tl.load(first_visible + row)
        begin = tl.min(oldest) // BLOCK * BLOCK
    share = tl.cdiv(tl.cdiv(length - begin, SPAN), splits) * SPAN
    begin += split * share
    end = tl.minimum(length, begin + share)
    top = tl.full([LANES], -1e30, tl.float32)  # finite, so an empty share gives no NaN
    total, blend = tl.zeros([LANES], tl.float32), tl.zeros([LANES, PADDED], tl.float32)
    if LANES > 16 and not BOUNDED:  # keys that every row sees need no mask
        clear = tl.maximum(begin, tl.minimum(end, tl.min(newest) + 1) // SPAN * SPAN)
        top, total, blend = _blend_keys(
            top, total, blend, queries, oldest, newest, keys, values, table, begin, clear,
            STRIDE, DIM, PADDED, SPAN, False, False, CAP, NATIVE,
        )  # fmt: skip
        begin = clear
    top, total, blend = _blend_keys(
        top, total, blend, queries, oldest, newest, keys, values, table, begin, end,
        STRIDE, DIM, PADDED, SPAN, True, BOUNDED, CAP, NATIVE,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    blend /= total[:, None]
    if GATED:  # each share alike, and so their mean
        gates = tl.load(source + (WIDTH - HEADS * DIM) + dims[None, :], stored, 0)
        blend *= tl.sigmoid(gates.to(tl.float32))
    if splits == 1:
        place = row.to(tl.int64) * HEADS + head
        tl.store(out + place[:, None] * DIM + dims[None, :], blend, stored)
    else:
        slot = (item * TOKENS + row - first) * HEADS + head
        tl.store(log_sums + slot, top + tl.log2(total), live)
        tl.store(partials + slot[:, None] * DIM + dims[None, :], blend, stored)


@triton.jit
def merge(
    out: tensor,
    partials: tensor,
    log_sums: tensor,
    items: tensor,
    ends: tensor,
    merges: tensor,
    TOKENS: constexpr,
    HEADS: constexpr,
    DIM: constexpr,
    PADDED: constexpr,
    MOST_SPLITS: constexpr,
) -> None:
    """Join the splits of one head of one tile, each weighted by its part of the softmax."""
    first_slot, head = tl.load(merges + tl.program_id(0)), tl.program_id(1)
    if first_slot < 0:
        return
    first = tl.load(items + first_slot * ITEM)
    splits = tl.load(items + first_slot * ITEM + 2)
    every, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED)
    for token in range(tl.minimum(tl.load(ends + first) - first, TOKENS)):
        base = (first_slot * TOKENS + token) * HEADS + head
        logs = tl.load(log_sums + base + every * (TOKENS * HEADS), every < splits, -float("inf"))
        top = tl.max(logs)
        joined = tl.zeros([PADDED], tl.float32)
        for start in range(0, splits, MERGED_AT_ONCE):
            some = start + tl.arange(0, MERGED_AT_ONCE)
            slots, used = base + some * (TOKENS * HEADS), some < splits
            weights = tl.exp2(tl.load(log_sums + slots, used, -float("inf")) - top)
            inside = used[:, None] & (dims < DIM)[None, :]
            blends = tl.load(partials + slots[:, None] * DIM + dims[None, :], inside, 0)
            joined += tl.sum(blends * weights[:, None], 0)
        place = (first + token).to(tl.int64) * HEADS + head
        tl.store(out + place * DIM + dims, joined / tl.sum(tl.exp2(logs - top)), dims < DIM)

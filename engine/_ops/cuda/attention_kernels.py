"""Triton kernels for attention over the paged cache. A cache of bytes holds FP8.

A row of `qkv` has `WIDTH` values. A head has `DIM`, which `PADDED` rounds up to a power of two.
`STRIDE` is the number of values from one block of the cache to the next.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from engine._ops import paging
from engine._ops.cuda.quantised_kernels import from_fp8, to_fp8

BLOCK = constexpr(paging.BLOCK_SIZE)
ITEM = constexpr(3)  # A row of `WorkItems.items` has this many values.
MERGED_AT_ONCE = constexpr(16)  # More splits at once would spill the registers for large heads.
# These change from step to step. Triton would compile anew for each alignment or value of 1.
_VARYING = ["sequences", "tables", "table_stride"]
_STORING = [*_VARYING, "positions"]
_VISIBLE = [*_VARYING, "first_visible", "last_visible", "gaps"]


@triton.jit
def _store(target: tensor, x: tensor, mask: tensor) -> None:
    """Write to the cache, rounding to FP8 if it holds bytes."""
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
    second_cos: tensor,
    second_sin: tensor,
    query_scale: tensor,
    query_norm: tensor,
    key_norm: tensor,
    eps: float,
    HALF: constexpr,
    SCALED: constexpr,
    SECOND_ANGLES: constexpr,
    NORM_BEFORE: constexpr,
    NORM_AFTER: constexpr,
    VALUE_NORM: constexpr,
) -> None:
    """Prepare one head of one token: rotate a query in place, or store a key with its value.

    RoPE rotates the first `HALF` values against the next `HALF`, and leaves the rest.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    half = tl.arange(0, PADDED // 2)
    dims = tl.arange(0, PADDED)
    is_rotated = half < HALF
    is_rest = (dims >= 2 * HALF) & (dims < DIM)
    source = qkv + row * WIDTH + head * DIM
    a = tl.load(source + half, is_rotated, 0).to(tl.float32)
    b = tl.load(source + HALF + half, is_rotated, 0).to(tl.float32)
    whole = tl.load(source + dims, dims < DIM, 0).to(tl.float32)
    scale = tl.full([], 1, tl.float32)
    if NORM_BEFORE:
        scale = tl.rsqrt(tl.sum(whole * whole) / DIM + eps)
        weight = query_norm if head < HEADS else key_norm
        a *= tl.load(weight + half, is_rotated, 0)
        b *= tl.load(weight + HALF + half, is_rotated, 0)
        whole *= tl.load(weight + dims, is_rest, 0)
    c = tl.load(cos + row * HALF + half, is_rotated, 0)
    s = tl.load(sin + row * HALF + half, is_rotated, 0)
    rotated_a = a * c - b * s
    if SECOND_ANGLES:
        c = tl.load(second_cos + row * HALF + half, is_rotated, 0)
        s = tl.load(second_sin + row * HALF + half, is_rotated, 0)
    rotated_b = b * c + a * s
    if NORM_AFTER:
        squares = tl.sum(rotated_a * rotated_a + rotated_b * rotated_b)
        squares += tl.sum(tl.where(is_rest, whole * whole, 0))
        scale = tl.rsqrt(squares / DIM + eps)
        weight = query_norm if head < HEADS else key_norm
        rotated_a *= tl.load(weight + half, is_rotated, 0)
        rotated_b *= tl.load(weight + HALF + half, is_rotated, 0)
        whole *= tl.load(weight + dims, is_rest, 0)
    if SCALED:
        scale *= tl.load(query_scale + row, head < HEADS, 1)
    rotated_a = rotated_a * scale
    rotated_b = rotated_b * scale
    whole = whole * scale
    tl.debug_barrier()  # Several threads may hold a short head, and all must have read it.
    if head < HEADS:
        tl.store(source + half, rotated_a, is_rotated)
        tl.store(source + HALF + half, rotated_b, is_rotated)
        if 2 * HALF < DIM:
            tl.store(source + dims, whole, is_rest)
    else:
        position = tl.load(positions + row)
        table = tables + tl.load(sequences + row) * table_stride
        block = tl.load(table + position // BLOCK)
        slot = block.to(tl.int64) * STRIDE + ((head - HEADS) * BLOCK + position % BLOCK) * DIM
        value = tl.load(source + KV_HEADS * DIM + dims, dims < DIM, 0).to(tl.float32)
        if VALUE_NORM:
            value *= tl.rsqrt(tl.sum(value * value) / DIM + eps)
        _store(values + slot + dims, value, dims < DIM)
        _store(keys + slot + half, rotated_a, is_rotated)
        _store(keys + slot + HALF + half, rotated_b, is_rotated)
        if 2 * HALF < DIM:
            _store(keys + slot + dims, whole, is_rest)


@triton.jit
def _accumulate(
    max_score: tensor,
    weight_sum: tensor,
    accumulator: tensor,
    queries: tensor,
    first_seen: tensor,
    last_seen: tensor,
    gap_start: tensor,
    gap_end: tensor,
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
    GAPPED: constexpr,
    CAP: constexpr,
    NATIVE: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Take the keys from `begin` to `end` into an online softmax, in base 2.

    Each lane has its highest score so far, the sum of its weights, and the weighted sum of its
    values. With `MASKED`, a lane sees no key after `last_seen`, and if `BOUNDED`, none before
    `first_seen`. If `GAPPED`, it also sees none from `gap_start` up to before `gap_end`.
    """
    dims = tl.arange(0, PADDED)
    scale = DIM**-0.5 * 1.4426950409  # The second factor is log2(e).
    for start in range(begin, end, SPAN):
        positions = start + tl.arange(0, SPAN)
        if MASKED:
            block = tl.load(table + positions // BLOCK, positions < end, 0)
        else:
            block = tl.load(table + positions // BLOCK)
        slots = block.to(tl.int64) * STRIDE + positions % BLOCK * DIM
        offsets = slots[:, None] + dims[None, :]
        if MASKED or DIM < PADDED:
            is_written = (positions < end)[:, None]
            if DIM < PADDED:
                is_written &= (dims < DIM)[None, :]
            key = tl.load(keys + offsets, is_written, 0)
            value = tl.load(values + offsets, is_written, 0)
        else:
            key = tl.load(keys + offsets)
            value = tl.load(values + offsets)
        if keys.dtype.element_ty == tl.uint8:
            key = from_fp8(key, queries.dtype, NATIVE)
            value = from_fp8(value, queries.dtype, NATIVE)
        scores = tl.dot(queries, key.T, input_precision="ieee")
        if CAP > 0:  # The soft cap uses that tanh(y) is 2 sigmoid(2y) - 1.
            scores = (2 * tl.sigmoid(scores * (2 * DIM**-0.5 / CAP)) - 1) * (CAP * DIM**0.5)
        if MASKED:
            is_visible = positions[None, :] <= last_seen[:, None]
            if BOUNDED:
                is_visible &= positions[None, :] >= first_seen[:, None]
            if GAPPED:
                is_before_gap = positions[None, :] < gap_start[:, None]
                is_visible &= is_before_gap | (positions[None, :] >= gap_end[:, None])
            scores = tl.where(is_visible, scores, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(max_score - new_max)
        accumulator *= rescale[:, None]
        accumulator = tl.dot(weights.to(value.dtype), value, accumulator, input_precision="ieee")
        max_score = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
    return max_score, weight_sum, accumulator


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
    gaps: tensor,
    GAPPED: constexpr,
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
    """Attend for one work item, which is one split of the context of one tile.

    A tile is up to `TOKENS` neighbouring tokens of a sequence, with the query heads of one KV head.
    `items` and `ends` are those of an `AttentionPlan`. A whole tile writes to `out`. A split one
    writes to its slot of `partials` and `log_sums`, for `merge`. `first_visible` is read only if
    `BOUNDED`, and `gaps` only if `GAPPED`.
    """
    kv_head = tl.program_id(0)
    item = tl.program_id(1)
    first_row = tl.load(items + item * ITEM)
    if first_row < 0:
        return
    split = tl.load(items + item * ITEM + 1)
    num_splits = tl.load(items + item * ITEM + 2)
    GROUP: constexpr = HEADS // KV_HEADS
    num_tokens = tl.minimum(tl.load(ends + first_row) - first_row, TOKENS)
    lanes = tl.arange(0, LANES)
    dims = tl.arange(0, PADDED)
    # A lane is one query head of one token. Spare lanes repeat the last token, and store nothing.
    row = first_row + tl.minimum(lanes // GROUP, num_tokens - 1)
    head = kv_head * GROUP + lanes % GROUP
    last_seen = tl.load(last_visible + row)
    is_live = lanes // GROUP < num_tokens
    source = qkv + (row.to(tl.int64) * WIDTH + head * DIM)[:, None]
    is_stored = is_live[:, None]
    if DIM < PADDED:
        queries = tl.load(source + dims[None, :], (dims < DIM)[None, :], 0)
        is_stored &= (dims < DIM)[None, :]
    else:
        queries = tl.load(source + dims[None, :])
    table = tables + tl.load(sequences + first_row) * table_stride
    keys = keys + kv_head * BLOCK * DIM
    values = values + kv_head * BLOCK * DIM

    first_seen = last_seen  # Unless `BOUNDED`, this is not read.
    begin = 0
    length = tl.max(last_seen) + 1
    if BOUNDED:
        first_seen = tl.load(first_visible + row)
        begin = tl.min(first_seen) // BLOCK * BLOCK
    gap_start = last_seen + 1  # Unless `GAPPED`, the gap is empty.
    gap_end = gap_start
    if GAPPED:
        gap_start = tl.load(gaps + 2 * row)
        gap_end = tl.load(gaps + 2 * row + 1)
    split_keys = tl.cdiv(tl.cdiv(length - begin, SPAN), num_splits) * SPAN
    begin += split * split_keys
    end = tl.minimum(length, begin + split_keys)
    max_score = tl.full([LANES], -1e30, tl.float32)  # It is finite, so an empty split gives no NaN.
    weight_sum = tl.zeros([LANES], tl.float32)
    accumulator = tl.zeros([LANES, PADDED], tl.float32)
    if LANES > 16 and not BOUNDED:  # The keys that every row sees need no mask.
        seen_by_all = tl.min(tl.minimum(last_seen + 1, gap_start))
        unmasked_end = tl.maximum(begin, tl.minimum(end, seen_by_all) // SPAN * SPAN)
        max_score, weight_sum, accumulator = _accumulate(
            max_score, weight_sum, accumulator, queries, first_seen, last_seen,
            gap_start, gap_end, keys, values, table, begin, unmasked_end,
            STRIDE, DIM, PADDED, SPAN, False, False, False, CAP, NATIVE,
        )  # fmt: skip
        begin = unmasked_end
    max_score, weight_sum, accumulator = _accumulate(
        max_score, weight_sum, accumulator, queries, first_seen, last_seen,
        gap_start, gap_end, keys, values, table, begin, end,
        STRIDE, DIM, PADDED, SPAN, True, BOUNDED, GAPPED, CAP, NATIVE,
    )  # fmt: skip

    weight_sum = tl.maximum(weight_sum, 1e-30)
    accumulator /= weight_sum[:, None]
    if GATED:  # Gating every split alike also gates their weighted mean.
        gates = tl.load(source + (WIDTH - HEADS * DIM) + dims[None, :], is_stored, 0)
        accumulator *= tl.sigmoid(gates.to(tl.float32))
    if num_splits == 1:
        out_head = row.to(tl.int64) * HEADS + head
        tl.store(out + out_head[:, None] * DIM + dims[None, :], accumulator, is_stored)
    else:
        slot = (item * TOKENS + row - first_row) * HEADS + head
        tl.store(log_sums + slot, max_score + tl.log2(weight_sum), is_live)
        tl.store(partials + slot[:, None] * DIM + dims[None, :], accumulator, is_stored)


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
    MAX_SPLITS: constexpr,
) -> None:
    """Join the splits of one head of one tile, each weighted by its part of the softmax."""
    first_slot = tl.load(merges + tl.program_id(0))
    head = tl.program_id(1)
    if first_slot < 0:
        return
    first_row = tl.load(items + first_slot * ITEM)
    num_splits = tl.load(items + first_slot * ITEM + 2)
    all_splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED)
    for token in range(tl.minimum(tl.load(ends + first_row) - first_row, TOKENS)):
        base = (first_slot * TOKENS + token) * HEADS + head
        log_pointers = log_sums + base + all_splits * (TOKENS * HEADS)
        logs = tl.load(log_pointers, all_splits < num_splits, -float("inf"))
        max_log = tl.max(logs)
        merged = tl.zeros([PADDED], tl.float32)
        for start in range(0, num_splits, MERGED_AT_ONCE):
            splits = start + tl.arange(0, MERGED_AT_ONCE)
            slots = base + splits * (TOKENS * HEADS)
            is_split = splits < num_splits
            weights = tl.exp2(tl.load(log_sums + slots, is_split, -float("inf")) - max_log)
            in_bounds = is_split[:, None] & (dims < DIM)[None, :]
            outputs = tl.load(partials + slots[:, None] * DIM + dims[None, :], in_bounds, 0)
            merged += tl.sum(outputs * weights[:, None], 0)
        out_head = (first_row + token).to(tl.int64) * HEADS + head
        tl.store(out + out_head * DIM + dims, merged / tl.sum(tl.exp2(logs - max_log)), dims < DIM)

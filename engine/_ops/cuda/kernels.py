"""Triton kernels. They compute in fp32, whatever the type of the tensors."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from engine._ops import paging

BLOCK = constexpr(paging.BLOCK)
SPAN = constexpr(64)  # keys in one turn of the attention's loop
# These change from step to step. Triton would compile anew for each alignment or value of 1.
_VARYING = ["positions", "sequences", "tables", "table_stride"]


@triton.jit
def rms_norm(
    out: tensor, x: tensor, weight: tensor, eps: float, WIDTH: constexpr, PADDED: constexpr
) -> None:
    columns = tl.arange(0, PADDED)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + at, inside, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + at, values * tl.load(weight + columns, inside, 0), inside)


@triton.jit
def swiglu(out: tensor, x: tensor, WIDTH: constexpr, STEP: constexpr) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, STEP)
    columns += tl.program_id(1) * STEP
    inside = columns < WIDTH
    gate = tl.load(x + 2 * start + columns, inside, 0).to(tl.float32)
    up = tl.load(x + 2 * start + WIDTH + columns, inside, 0)
    tl.store(out + start + columns, gate * tl.sigmoid(gate) * up, inside)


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
        at = (
            (block.to(tl.int64) * KV_HEADS + head - HEADS) * BLOCK + position % BLOCK
        ) * DIM + half
        for side in tl.static_range(2):
            value = tl.load(source + KV_HEADS * DIM + side * (DIM // 2), inside)
            tl.store(values + at + side * (DIM // 2), value, inside)
        target = keys + at
    tl.debug_barrier()  # threads may hold copies of a short head, and all must have read it
    tl.store(target, a * c - b * s, inside)
    tl.store(target + DIM // 2, b * c + a * s, inside)


@triton.jit(
    do_not_specialize=[*_VARYING, "rows", "splits"], do_not_specialize_on_alignment=_VARYING
)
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
    out: tensor,
    log_sums: tensor,
    rows: int,
    splits: int,
    GROUP: constexpr,
    TOKENS: constexpr,
    SPLIT: constexpr,
) -> None:
    """Causal attention over the paged cache, for any mix of prompts and streams.

    A program takes up to TOKENS neighbours of one sequence, with the query heads of one KV head,
    over one share of their context. Every row has a program, and those that do not lead such a
    tile return at once, so the grid depends on the size of the batch alone.
    """
    first, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    sequence = tl.load(sequences + first)
    if (first % TOKENS != 0) & (tl.load(sequences + tl.maximum(first - 1, 0)) == sequence):
        return
    lanes, dims = tl.arange(0, TOKENS * GROUP), tl.arange(0, PADDED)
    row, member = first + lanes // GROUP, lanes % GROUP
    live = (row < rows) & (row // TOKENS == first // TOKENS) & (member < HEADS // KV_HEADS)
    live &= tl.load(sequences + row, live, -1) == sequence
    position = tl.load(positions + row, live, -1)
    head, wide = kv_head * (HEADS // KV_HEADS) + member, (dims < DIM)[None, :]
    at = (row.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head) * DIM
    queries = tl.load(qkv + at[:, None] + dims[None, :], live[:, None] & wide, 0)

    length = tl.max(position) + 1
    share = tl.cdiv(tl.cdiv(length, SPAN), splits) * SPAN
    top = tl.full([TOKENS * GROUP], -1e30, tl.float32)  # finite, so an empty share gives no NaN
    total = tl.zeros([TOKENS * GROUP], tl.float32)
    blend = tl.zeros([TOKENS * GROUP, PADDED], tl.float32)
    for start in range(split * share, tl.minimum(length, (split + 1) * share), SPAN):
        seen = start + tl.arange(0, SPAN)
        block = tl.load(tables + sequence * table_stride + seen // BLOCK, seen < length, 0)
        slots = ((block.to(tl.int64) * KV_HEADS + kv_head) * BLOCK + seen % BLOCK) * DIM
        where, written = slots[:, None] + dims[None, :], (seen < length)[:, None] & wide
        scores = tl.dot(queries, tl.load(keys + where, written, 0).T, input_precision="ieee")
        scores = tl.where(seen[None, :] <= position[:, None], scores * DIM**-0.5, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        value = tl.load(values + where, written, 0)
        blend = tl.dot(
            weights.to(value.dtype), value, blend * fade[:, None], input_precision="ieee"
        )
        top, total = higher, total * fade + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)
    place = (row.to(tl.int64) * HEADS + head) * splits + split
    tl.store(
        out + place[:, None] * DIM + dims[None, :], blend / total[:, None], live[:, None] & wide
    )
    if SPLIT:
        tl.store(log_sums + place, top + tl.log(total), live)


@triton.jit(do_not_specialize=["splits"])
def merge(
    out: tensor,
    shares: tensor,
    log_sums: tensor,
    splits: int,
    DIM: constexpr,
    PADDED: constexpr,
    MOST: constexpr,
) -> None:
    """Joins the shares of one head of one token, each by its part of the softmax."""
    head, split, dims = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, PADDED)
    place, live = head * splits + split, split < splits
    logs = tl.load(log_sums + place, live, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    inside = live[:, None] & (dims < DIM)[None, :]
    blends = tl.load(shares + place[:, None] * DIM + dims[None, :], inside, 0)
    joined = tl.sum(blends * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + dims, joined, dims < DIM)

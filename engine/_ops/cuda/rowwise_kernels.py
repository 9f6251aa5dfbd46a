"""Triton kernels that take a row at a time. They compute in fp32, whatever the tensors' type."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def rms_norm(
    out: tensor,
    x: tensor,
    weight: tensor,
    eps: float,
    scale: float,
    WIDTH: constexpr,
    PADDED: constexpr,
    ADDS: constexpr,
) -> None:
    """Normalise one row into `out`. With `ADDS`, `out` becomes `scale` times the sum of both."""
    columns = tl.arange(0, PADDED)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    in_bounds = columns < WIDTH
    values = tl.load(x + offsets, in_bounds, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= tl.load(weight + columns, in_bounds, 0)
    if ADDS:
        values = (values + tl.load(out + offsets, in_bounds, 0)) * scale
    tl.store(out + offsets, values, in_bounds)


@triton.jit
def swiglu(out: tensor, x: tensor, WIDTH: constexpr, STEP: constexpr, GELU: constexpr) -> None:
    """Compute `STEP` outputs of one row. A row of `x` has `WIDTH` gates, and then their values."""
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.arange(0, STEP)
    columns += tl.program_id(1) * STEP
    in_bounds = columns < WIDTH
    gate = tl.load(x + 2 * start + columns, in_bounds, 0).to(tl.float32)
    up = tl.load(x + 2 * start + WIDTH + columns, in_bounds, 0)
    inner = gate
    if GELU:  # GELU's (1 + tanh(y)) / 2 is the sigmoid of 2y.
        inner = 1.5957691216 * (gate + 0.044715 * gate * gate * gate)
    tl.store(out + start + columns, gate * tl.sigmoid(inner) * up, in_bounds)


@triton.jit
def multiply(
    x: tensor, by: tensor, WIDTH: constexpr, STEP: constexpr, COLUMN: constexpr, SIGMOID: constexpr
) -> None:
    """Multiply `STEP` values of one row in place. With `COLUMN`, `by` has one factor a row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    offsets = row * WIDTH + columns
    in_bounds = columns < WIDTH
    factor = tl.load(by + row) if COLUMN else tl.load(by + offsets, in_bounds, 0)
    factor = factor.to(tl.float32)
    if SIGMOID:
        factor = tl.sigmoid(factor)
    tl.store(x + offsets, tl.load(x + offsets, in_bounds, 0) * factor, in_bounds)


@triton.jit
def rotate(
    qkv: tensor,
    cos: tensor,
    sin: tensor,
    HEADS: constexpr,
    HALF: constexpr,
    PADDED_HEADS: constexpr,
    PADDED_HALF: constexpr,
) -> None:
    """Apply RoPE to the queries and keys of one token of a tower, in place."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    half = tl.arange(0, PADDED_HALF)[None, :]
    pointers = qkv + (row * 3 * HEADS + heads) * 2 * HALF + half
    in_bounds = (heads < 2 * HEADS) & (half < HALF)
    a = tl.load(pointers, in_bounds, 0).to(tl.float32)
    b = tl.load(pointers + HALF, in_bounds, 0).to(tl.float32)
    c = tl.load(cos + row * HALF + half, half < HALF, 0)
    s = tl.load(sin + row * HALF + half, half < HALF, 0)
    tl.debug_barrier()  # Several threads may hold a short head, and all must have read it.
    tl.store(pointers, a * c - b * s, in_bounds)
    tl.store(pointers + HALF, b * c + a * s, in_bounds)


@triton.jit
def sum_parts(
    out: tensor, parts: tensor, WIDTH: constexpr, PARTS: constexpr, STEP: constexpr, ADDS: constexpr
) -> None:
    """Sum `STEP` columns of one row of [rows, PARTS, WIDTH]. With `ADDS`, add that to `out`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    in_bounds = columns < WIDTH
    total = tl.zeros([STEP], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (row * PARTS + part) * WIDTH + columns, in_bounds, 0)
    if ADDS:
        total += tl.load(out + row * WIDTH + columns, in_bounds, 0)
    tl.store(out + row * WIDTH + columns, total, in_bounds)

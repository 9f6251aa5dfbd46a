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
    columns = tl.arange(0, PADDED)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + at, inside, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= tl.load(weight + columns, inside, 0)
    if ADDS:
        values = (values + tl.load(out + at, inside, 0)) * scale
    tl.store(out + at, values, inside)


@triton.jit
def swiglu(out: tensor, x: tensor, WIDTH: constexpr, STEP: constexpr, GELU: constexpr) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, STEP)
    columns += tl.program_id(1) * STEP
    inside = columns < WIDTH
    gate = tl.load(x + 2 * start + columns, inside, 0).to(tl.float32)
    up = tl.load(x + 2 * start + WIDTH + columns, inside, 0)
    inner = gate
    if GELU:  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        inner = 1.5957691216 * (gate + 0.044715 * gate * gate * gate)
    tl.store(out + start + columns, gate * tl.sigmoid(inner) * up, inside)


@triton.jit
def multiply(
    x: tensor, by: tensor, WIDTH: constexpr, STEP: constexpr, COLUMN: constexpr, SIGMOID: constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    at, inside = row * WIDTH + columns, columns < WIDTH
    factor = (tl.load(by + row) if COLUMN else tl.load(by + at, inside, 0)).to(tl.float32)
    if SIGMOID:
        factor = tl.sigmoid(factor)
    tl.store(x + at, tl.load(x + at, inside, 0) * factor, inside)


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
    """Rope on the queries and keys of one token of a tower, in place."""
    row = tl.program_id(0).to(tl.int64)
    heads, half = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    at = qkv + (row * 3 * HEADS + heads) * 2 * HALF + half
    inside = (heads < 2 * HEADS) & (half < HALF)
    a, b = tl.load(at, inside, 0).to(tl.float32), tl.load(at + HALF, inside, 0).to(tl.float32)
    c = tl.load(cos + row * HALF + half, half < HALF, 0)
    s = tl.load(sin + row * HALF + half, half < HALF, 0)
    tl.debug_barrier()  # threads may hold copies of a short head, and all must have read it
    tl.store(at, a * c - b * s, inside)
    tl.store(at + HALF, b * c + a * s, inside)

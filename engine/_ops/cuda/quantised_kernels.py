"""Triton kernels for quantised weights. FP8 is passed as bytes, which every GPU can load."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from engine._ops import narrow

SPAN, HALF = constexpr(narrow.SPAN), constexpr(narrow.SPAN // 2)


@triton.jit
def to_fp8(x: tensor, NAN: constexpr) -> tensor:
    """The nearest FP8's byte, ties to even, or `NAN`. What is too large saturates."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    # Beside 2 ** 14, fp32's last bit is worth the least FP8.
    small = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    signed = tl.where(size < 2**-6, small, normal) | (x.to(tl.int32, bitcast=True) >> 24 & 128)
    return tl.where(x == x, signed, NAN).to(tl.uint8)


@triton.jit
def from_fp8(codes: tensor, TYPE: constexpr, NATIVE: constexpr) -> tensor:
    """Exact. Unless the GPU converts them, the bits move to their places in fp16."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values.to(TYPE)


@triton.jit
def _less_zero(levels: tensor, zero: tensor, TYPE: constexpr) -> tensor:
    """In 128 as bf16 and in 1024 as fp16 the last bit is worth 1, so nothing is converted."""
    if tl.float32 == TYPE:
        levels, zero = levels.to(TYPE), zero.to(TYPE)
    else:
        BASE: constexpr = 0x4300 if tl.bfloat16 == TYPE else 0x6400
        levels = (levels.to(tl.int16) | BASE).to(TYPE, bitcast=True)
        zero = (zero.to(tl.int16) | BASE).to(TYPE, bitcast=True)
    return levels - zero[:, None]


@triton.jit
def _inputs(x: tensor, start: tensor, INPUTS: constexpr, K: constexpr) -> tensor:
    k = (start + tl.arange(0, K))[:, None]
    at = x[None, :] + k
    return tl.load(at, k < INPUTS, 0) if INPUTS % SPAN.value else tl.load(at)


@triton.jit
def narrow_dot(
    x: tensor,
    levels: tensor,
    scales: tensor,
    zeros: tensor,
    expert: tensor,
    n: tensor,
    split: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    BITS: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    NATIVE: constexpr,
    SPLITS: constexpr,
) -> tensor:
    """Outputs `n` by the rows that `x` points to, over one of `SPLITS` parts of the inputs.

    Each turn of the loop stays within a group, whose scale is applied to its sum.
    """
    TYPE: constexpr = x.dtype.element_ty
    WIDTH: constexpr = INPUTS if BITS == 8 else (INPUTS + SPAN - 1) // SPAN * HALF
    K: constexpr = 32 if GROUP % 64 else SPAN.value if GROUP % SPAN.value == 0 and BITS == 8 else 64
    TURNS: constexpr = (WIDTH + K - 1) // K
    SHARE: constexpr = (TURNS + SPLITS - 1) // SPLITS
    k, total = tl.arange(0, K), tl.zeros([n.shape[0], x.shape[0]], tl.float32)
    levels += (expert * OUTPUTS + n).to(tl.int64)[:, None] * WIDTH + k[None, :]
    own = expert * (GROUPS * OUTPUTS) + n
    for turn in range(split * SHARE, tl.minimum((split + 1) * SHARE, TURNS)):
        start = turn * K
        if WIDTH % K == 0:
            codes = tl.load(levels + start)
        else:
            codes = tl.load(levels + start, (start + k < WIDTH)[None, :], 0)
        if BITS == 4 and K < HALF:
            start = (turn // 2 * 4 + turn % 2) * K
        elif BITS == 4:
            start = turn * SPAN
        at = own + tl.minimum(start // GROUP, GROUPS - 1) * OUTPUTS
        if BITS == 8:
            left = from_fp8(codes, TYPE, NATIVE)
        else:
            zero = tl.load(zeros + at)
            left = _less_zero(codes & 15, zero, TYPE)
        part = tl.dot(left, _inputs(x, start, INPUTS, K), input_precision="ieee")
        if BITS == 4:
            if GROUP % SPAN.value:  # the upper halves may be of another group
                total += part * tl.load(scales + at)[:, None]
                at = own + tl.minimum((start + HALF) // GROUP, GROUPS - 1) * OUTPUTS
                zero, part = tl.load(zeros + at), tl.zeros_like(part)
            right = _inputs(x, start + HALF, INPUTS, K)
            part = tl.dot(_less_zero(codes >> 4, zero, TYPE), right, part, input_precision="ieee")
        total += part * tl.load(scales + at)[:, None]
    return total


@triton.jit(do_not_specialize=["rows"])
def narrow_product(
    out: tensor,
    x: tensor,
    rows: int,
    levels: tensor,
    scales: tensor,
    zeros: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    BITS: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    NATIVE: constexpr,
    M: constexpr,
    N: constexpr,
    SPLITS: constexpr,
) -> None:
    """`N` outputs of `M` rows, into [rows, SPLITS, OUTPUTS]."""
    m = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)
    n, split = tl.program_id(1) * N + tl.arange(0, N), tl.program_id(2)
    read = n if OUTPUTS % N == 0 else tl.minimum(n, OUTPUTS - 1)
    total = narrow_dot(
        x + tl.minimum(m, rows - 1) * INPUTS, levels, scales, zeros, 0, read, split,
        OUTPUTS, INPUTS, BITS, GROUP, GROUPS, NATIVE, SPLITS,
    )  # fmt: skip
    stored = (m < rows)[None, :] & (n < OUTPUTS)[:, None]
    tl.store(out + (m * SPLITS + split)[None, :] * OUTPUTS + n[:, None], total, stored)


@triton.jit
def widen(
    out: tensor,
    levels: tensor,
    scales: tensor,
    zeros: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    BITS: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    NATIVE: constexpr,
    N: constexpr,
) -> None:
    """One span of `N` outputs, as four pieces of 32 that each lie within a group."""
    n = tl.minimum(tl.program_id(1) * N + tl.arange(0, N), OUTPUTS - 1).to(tl.int64)
    span, k = tl.program_id(0), tl.arange(0, 32)[None, :]
    WIDTH: constexpr = INPUTS if BITS == 8 else (INPUTS + SPAN - 1) // SPAN * HALF
    levels += n[:, None] * WIDTH + k
    for piece in tl.static_range(4):
        start = span * SPAN + piece * 32
        inside, at = start + k < INPUTS, tl.minimum(start // GROUP, GROUPS - 1) * OUTPUTS + n
        if BITS == 8:
            values = from_fp8(tl.load(levels + start, inside, 0), tl.float32, NATIVE)
        else:
            codes = tl.load(levels + span * HALF + piece % 2 * 32) >> piece // 2 * 4 & 15
            values = _less_zero(codes, tl.load(zeros + at), tl.float32)
        values *= tl.load(scales + at)[:, None]
        tl.store(out + n[:, None] * INPUTS + start + k, values, inside)


@triton.jit(do_not_specialize=["rows"])
def quantise(
    out: tensor,
    scales: tensor,
    x: tensor,
    rows: int,
    WIDTH: constexpr,
    GROUP: constexpr,
    PADDED: constexpr,
    AT_ONCE: constexpr,
) -> None:
    """Some groups of one row to FP8, with scales [groups, rows]. Rows past `rows` become 0."""
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    columns = tl.arange(0, PADDED)[None, :]
    at, inside = row * WIDTH + groups[:, None] * GROUP + columns, columns < GROUP
    values = tl.load(x + at, inside & (row < rows), 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(out + at, to_fp8(values * (1 / scale)[:, None], 0x7F), inside)
    tl.store(scales + groups * tl.num_programs(0) + row, scale)

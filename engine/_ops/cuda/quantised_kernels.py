"""Triton kernels for quantised weights. FP8 is passed as bytes, which every GPU can load.

`weights` holds the codes as `WeightPacker` packs them. `scales` and `zeros` lie as [GROUPS,
OUTPUTS], and `GROUP` inputs share each. `FLOAT` says that the codes are FP8 or FP4, which have no
zeros. Only FP4 has `microscales`, with a row for each output. `NATIVE` says that the GPU can
convert FP8 itself.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from engine._ops import quantised_matrix

SPAN = constexpr(quantised_matrix.SPAN)
HALF = constexpr(quantised_matrix.SPAN // 2)  # A span of 4-bit codes takes this many bytes.
MICRO = constexpr(quantised_matrix.MICRO_GROUP_SIZE)


@triton.jit
def to_fp8(x: tensor, NAN: constexpr) -> tensor:
    """Return the byte of the nearest FP8, with ties to even, or `NAN`. Large values saturate."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    # This lowers the exponent's bias from 127 to 7, and rounds away 20 bits of the mantissa.
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    # Next to 2 ** 14, fp32's last bit is worth the smallest FP8, so the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    unsigned = tl.where(magnitude < 2**-6, subnormal, normal)
    signed = unsigned | (x.to(tl.int32, bitcast=True) >> 24 & 128)
    return tl.where(x == x, signed, NAN).to(tl.uint8)


@triton.jit
def from_fp8(codes: tensor, TYPE: constexpr, NATIVE: constexpr) -> tensor:
    """Convert FP8 bytes exactly. Unless the GPU can, the bits are moved to their places in fp16."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values.to(TYPE)


@triton.jit
def _from_fp4(codes: tensor, microscales: tensor, TYPE: constexpr, NATIVE: constexpr) -> tensor:
    """Return FP4 codes times their microscales, of which each row's first is at `microscales`.

    A product has six significant bits and is at most 2688, so it is exact in any `TYPE`.
    """
    N: constexpr = codes.shape[0]
    K: constexpr = codes.shape[1]
    bits = codes.to(tl.int16)
    # In the same places of an fp16 number, the bits are worth 2 ** 14 times less.
    values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True) * 16384.0
    stored = tl.load(microscales[:, None] + tl.arange(0, K // MICRO)[None, :])
    factors = from_fp8(stored, tl.float16, NATIVE)[:, :, None]
    return (values * tl.broadcast_to(factors, N, K // MICRO, MICRO).reshape(N, K)).to(TYPE)


@triton.jit
def _from_integers(codes: tensor, zero: tensor, TYPE: constexpr) -> tensor:
    """Return `codes - zero` for codes of up to 8 bits. It is exact even in bf16."""
    return (codes.to(tl.float32) - zero.to(tl.float32)[:, None]).to(TYPE)


@triton.jit
def _subtract_zero(codes: tensor, zero: tensor, TYPE: constexpr) -> tensor:
    """Return `codes - zero` as `TYPE`, for 4-bit codes.

    The last bit of 128 in bf16, and of 1024 in fp16, is worth 1. So setting a code's bits in that
    number adds the code to it, with no conversion, and the subtraction cancels the number.
    """
    if tl.float32 == TYPE:
        codes = codes.to(TYPE)
        zero = zero.to(TYPE)
    else:
        BASE: constexpr = 0x4300 if tl.bfloat16 == TYPE else 0x6400
        codes = (codes.to(tl.int16) | BASE).to(TYPE, bitcast=True)
        zero = (zero.to(tl.int16) | BASE).to(TYPE, bitcast=True)
    return codes - zero[:, None]


@triton.jit
def _load_inputs(x: tensor, start: tensor, INPUTS: constexpr, K: constexpr) -> tensor:
    """Load `K` inputs from `start` on, of each row that `x` points to, as [K, rows]."""
    k = (start + tl.arange(0, K))[:, None]
    pointers = x[None, :] + k
    return tl.load(pointers, k < INPUTS, 0) if INPUTS % SPAN.value else tl.load(pointers)


@triton.jit
def quantised_dot(
    x: tensor,
    weights: tensor,
    scales: tensor,
    zeros: tensor,
    microscales: tensor,
    expert: tensor,
    n: tensor,
    split: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    BITS: constexpr,
    FLOAT: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    NATIVE: constexpr,
    SPLITS: constexpr,
) -> tensor:
    """Return the outputs `n` of the rows that `x` points to, over one split of the inputs.

    An iteration loads `K` bytes of each output. Each of its dots stays within one group, so the
    group's scale is applied to the sum. In 4 bits, the bytes' low nibbles are the inputs from
    `start` on, and their high nibbles are those from `start + HALF` on.
    """
    TYPE: constexpr = x.dtype.element_ty
    ROW_BYTES: constexpr = INPUTS if BITS == 8 else (INPUTS + SPAN - 1) // SPAN * HALF
    LARGEST_K: constexpr = SPAN.value if GROUP % SPAN.value == 0 and BITS == 8 else 64
    K: constexpr = 32 if GROUP % 64 else LARGEST_K
    STEPS: constexpr = (ROW_BYTES + K - 1) // K
    STEPS_PER_SPLIT: constexpr = (STEPS + SPLITS - 1) // SPLITS
    k = tl.arange(0, K)
    total = tl.zeros([n.shape[0], x.shape[0]], tl.float32)
    weights += (expert * OUTPUTS + n).to(tl.int64)[:, None] * ROW_BYTES + k[None, :]
    microscales += (expert * OUTPUTS + n).to(tl.int64) * (ROW_BYTES * 2 // MICRO)
    first_scales = expert * (GROUPS * OUTPUTS) + n
    for step in range(split * STEPS_PER_SPLIT, tl.minimum((split + 1) * STEPS_PER_SPLIT, STEPS)):
        start = step * K
        if ROW_BYTES % K == 0:
            codes = tl.load(weights + start)
        else:
            codes = tl.load(weights + start, (start + k < ROW_BYTES)[None, :], 0)
        # From here on, `start` counts inputs and not bytes.
        if BITS == 4 and K < HALF:
            start = (step // 2 * 4 + step % 2) * K
        elif BITS == 4:
            start = step * SPAN
        group = first_scales + tl.minimum(start // GROUP, GROUPS - 1) * OUTPUTS
        if BITS == 8 and FLOAT:
            left = from_fp8(codes, TYPE, NATIVE)
        elif BITS == 8:
            left = _from_integers(codes, tl.load(zeros + group), TYPE)
        elif FLOAT:
            left = _from_fp4(codes & 15, microscales + start // MICRO, TYPE, NATIVE)
        else:
            zero = tl.load(zeros + group)
            left = _subtract_zero(codes & 15, zero, TYPE)
        part = tl.dot(left, _load_inputs(x, start, INPUTS, K), input_precision="ieee")
        if BITS == 4:
            if GROUP % SPAN.value:  # The high nibbles may belong to another group.
                total += part * tl.load(scales + group)[:, None]
                group = first_scales + tl.minimum((start + HALF) // GROUP, GROUPS - 1) * OUTPUTS
                zero = tl.load(zeros + group)
                part = tl.zeros_like(part)
            right = _load_inputs(x, start + HALF, INPUTS, K)
            if FLOAT:
                left = _from_fp4(codes >> 4, microscales + (start + HALF) // MICRO, TYPE, NATIVE)
            else:
                left = _subtract_zero(codes >> 4, zero, TYPE)
            part = tl.dot(left, right, part, input_precision="ieee")
        total += part * tl.load(scales + group)[:, None]
    return total


@triton.jit(do_not_specialize=["rows"])
def quantised_matmul(
    out: tensor,
    x: tensor,
    rows: int,
    weights: tensor,
    scales: tensor,
    zeros: tensor,
    microscales: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    BITS: constexpr,
    FLOAT: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    NATIVE: constexpr,
    M: constexpr,
    N: constexpr,
    SPLITS: constexpr,
) -> None:
    """Compute `N` outputs of `M` rows over one split, into [rows, SPLITS, OUTPUTS]."""
    m = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)
    n = tl.program_id(1) * N + tl.arange(0, N)
    split = tl.program_id(2)
    # Rows and outputs past the end read the last one, and are not stored.
    clamped_n = n if OUTPUTS % N == 0 else tl.minimum(n, OUTPUTS - 1)
    total = quantised_dot(
        x + tl.minimum(m, rows - 1) * INPUTS, weights, scales, zeros, microscales,
        0, clamped_n, split, OUTPUTS, INPUTS, BITS, FLOAT, GROUP, GROUPS, NATIVE, SPLITS,
    )  # fmt: skip
    in_bounds = (m < rows)[None, :] & (n < OUTPUTS)[:, None]
    tl.store(out + (m * SPLITS + split)[None, :] * OUTPUTS + n[:, None], total, in_bounds)


@triton.jit
def dequantise(
    out: tensor,
    weights: tensor,
    scales: tensor,
    zeros: tensor,
    microscales: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    BITS: constexpr,
    FLOAT: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    NATIVE: constexpr,
    N: constexpr,
) -> None:
    """Dequantise one span of `N` outputs, as four pieces of 32 that each lie within a group."""
    n = tl.minimum(tl.program_id(1) * N + tl.arange(0, N), OUTPUTS - 1).to(tl.int64)
    span = tl.program_id(0)
    k = tl.arange(0, 32)[None, :]
    ROW_BYTES: constexpr = INPUTS if BITS == 8 else (INPUTS + SPAN - 1) // SPAN * HALF
    weights += n[:, None] * ROW_BYTES + k
    microscales += n * (ROW_BYTES * 2 // MICRO)
    for piece in tl.static_range(4):
        start = span * SPAN + piece * 32
        in_bounds = start + k < INPUTS
        group = tl.minimum(start // GROUP, GROUPS - 1) * OUTPUTS + n
        if BITS == 8:
            codes = tl.load(weights + start, in_bounds, 0)
        else:
            # The first two pieces are the span's low nibbles, and the last two its high ones.
            pairs = tl.load(weights + span * HALF + piece % 2 * 32)
            codes = (pairs >> (piece // 2 * 4)) & 15
        if not FLOAT:
            values = _from_integers(codes, tl.load(zeros + group), tl.float32)
        elif BITS == 8:
            values = from_fp8(codes, tl.float32, NATIVE)
        else:
            values = _from_fp4(codes, microscales + start // MICRO, tl.float32, NATIVE)
        values *= tl.load(scales + group)[:, None]
        tl.store(out + n[:, None] * INPUTS + start + k, values, in_bounds)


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
    """Quantise `AT_ONCE` groups of one row to FP8, with scales of [groups, rows].

    The padding rows, from `rows` on, become 0.
    """
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    columns = tl.arange(0, PADDED)[None, :]
    offsets = row * WIDTH + groups[:, None] * GROUP + columns
    in_bounds = columns < GROUP
    values = tl.load(x + offsets, in_bounds & (row < rows), 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(out + offsets, to_fp8(values * (1 / scale)[:, None], 0x7F), in_bounds)
    tl.store(scales + groups * tl.num_programs(0) + row, scale)

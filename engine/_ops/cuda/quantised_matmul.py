"""Products with quantised weights. Which is used for how many rows follows times on an H200."""

import math
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType
from triton import cdiv, next_power_of_2

from engine._ops.cuda import experts_kernels
from engine._ops.cuda import narrow_kernels as kernels
from engine._ops.narrow import FP8, SPAN
from engine._ops.operands import Weight

LEAST_FP8_GPU = 89  # its compute capability
MOST_KERNEL_ROWS = 256  # past that, widening the matrix first costs less than the kernel loses
_MOST_ROWS_BEFORE_TORCH = 16
_BLOCK, _BLOCKS_AT_ONCE = 128, 4  # cuBLAS takes their scales, and rows, in fours


class _Tile(NamedTuple):
    rows: int
    outputs: int
    splits: int  # of the inputs, so that a few rows still fill the device
    stages: int


def _tile(x: Tensor, weight: Weight) -> _Tile:
    if x.itemsize > 2:
        return _Tile(16, 64, 1, 2)
    if len(x) > 64:
        return _Tile(128, 64, 1, 3)
    splits = 1 if weight.bits == 8 and weight.outputs >= 1 << 14 else 4
    return _Tile(16 if len(x) <= 16 else 64, 64, splits, 4)


def arrange(weight: Weight) -> Weight:
    """A group's scales and zeros side by side in memory, and those of whole blocks if it has."""
    assert weight.scales is not None
    scales, blocks = weight.scales.mT.contiguous().mT, None
    zeros = None if weight.zeros is None else weight.zeros.mT.contiguous().mT
    uneven = weight.outputs % _BLOCK or weight.inputs % (_BLOCK * _BLOCKS_AT_ONCE)
    if (weight.bits, weight.group, scales.ndim) == (8, _BLOCK, 2) and not uneven:
        firsts = scales[::_BLOCK].contiguous()
        blocks = firsts if firsts.repeat_interleave(_BLOCK, 0).equal(scales) else None
    return replace(weight, scales=scales, zeros=zeros, block_scales=blocks)


def operands(weight: Weight, capability: int) -> tuple[Any, ...]:
    """As the kernels take them. What one does not read is given any tensor."""
    scales = weight.data if weight.scales is None else weight.scales
    zeros = weight.data if weight.zeros is None else weight.zeros
    sizes = (weight.outputs, weight.inputs, weight.bits, weight.group, scales.shape[-1])
    return weight.data, scales, zeros, *sizes, capability >= LEAST_FP8_GPU


def in_kernel(x: Tensor, weight: Weight, capability: int, add_to: Tensor | None) -> Tensor:
    """Widens a tile at a time, in registers. `x` has the order of the weight's columns."""
    (m, n, splits, stages), rows, outputs = _tile(x, weight), len(x), weight.outputs
    out = x.new_empty(rows, outputs) if add_to is None else add_to
    direct = splits == 1 and add_to is None
    parts = out if direct else x.new_empty(rows, splits, outputs, dtype=torch.float32)
    kernels.narrow_product[cdiv(rows, m), cdiv(outputs, n), splits](
        parts, x, rows, *operands(weight, capability), m, n, splits, num_warps=4, num_stages=stages
    )
    if not direct:
        given = (out, parts, outputs, splits, 1024, add_to is not None)
        experts_kernels.join[rows, cdiv(outputs, 1024)](*given)
    return out


def widened(weight: Weight, dtype: torch.dtype, capability: int) -> Weight:
    """For one product. Its columns keep their order."""
    outputs, inputs, n = weight.outputs, weight.inputs, 32
    data = weight.data.new_empty(outputs, inputs, dtype=dtype)
    kernels.widen[cdiv(inputs, SPAN), cdiv(outputs, n)](data, *operands(weight, capability), n)
    return Weight(data, outputs, inputs, weight.bias)


def suits_torch(x: Tensor, weight: Weight, capability: int) -> bool:
    """Whether torch has a product in FP8 for it, which is also the faster."""
    if weight.bits != 8 or x.dtype is not torch.bfloat16 or len(x) <= _MOST_ROWS_BEFORE_TORCH:
        return False
    if weight.block_scales is not None:
        return capability == 90
    aligned = math.gcd(weight.outputs, weight.inputs) % 16 == 0
    return capability >= LEAST_FP8_GPU and weight.group >= weight.inputs and aligned


def in_fp8(x: Tensor, weight: Weight) -> Tensor:
    """Torch's, on activations that are quantised as the weights are: by block, or by row."""
    (rows, width), blocks = x.shape, weight.block_scales
    assert weight.scales is not None
    group, at_once = (width, 1) if blocks is None else (_BLOCK, _BLOCKS_AT_ONCE)
    codes = x.new_empty(rows + -rows % at_once, width, dtype=torch.uint8)
    scales = x.new_empty(width // group, len(codes), dtype=torch.float32)
    padded = next_power_of_2(group)
    warps = min(16, cdiv(padded, 1024))
    kernels.quantise[len(codes), len(scales) // at_once](
        codes, scales, x, rows, width, group, padded, at_once, num_warps=warps
    )
    if blocks is None:
        left = (scales.view(-1, 1), ScalingType.RowWise)
        right = (weight.scales.view(-1).view(1, -1), ScalingType.RowWise)
    else:
        left = (scales.T, ScalingType.BlockWise1x128)
        right = (blocks.T, ScalingType.BlockWise128x128)
    given = (codes.view(FP8), weight.data.view(FP8).T, *left, *right)
    y = functional.scaled_mm(*given, output_dtype=x.dtype, use_fast_accum=blocks is None)
    return y[:rows]

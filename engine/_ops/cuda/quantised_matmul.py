"""Launches the three kinds of matmul with a quantised weight.

`fused_matmul` dequantises in registers, and suits a few rows. For many rows, `dequantise` makes a
temporary matrix for cuBLAS. `fp8_matmul` needs an FP8 weight and a recent GPU. The thresholds
between them follow times that were measured on an H200.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType
from triton import cdiv, next_power_of_2

from engine._ops.cuda import quantised_kernels as kernels
from engine._ops.cuda import rowwise
from engine._ops.cuda.packing import FP8_BLOCK, FP8_BLOCKS_AT_ONCE
from engine._ops.operands import Weight
from engine._ops.quantised_matrix import FP8, SPAN

MIN_FP8_CAPABILITY = 89  # A GPU has FP8 instructions from this compute capability on.
MAX_FUSED_ROWS = 256  # Past this, dequantising the matrix first costs less than the kernel loses.
_MAX_ROWS_WITHOUT_FP8_MATMUL = 16
_DEQUANTISED_OUTPUTS = 32  # One program of `dequantise` takes this many.


class _MatmulTile(NamedTuple):
    """The share of a fused matmul that one program computes."""

    rows: int
    outputs: int
    splits: int  # The inputs are split this many ways, so that a few rows still fill the device.
    stages: int


def _choose_tile(x: Tensor, weight: Weight) -> _MatmulTile:
    if x.itemsize > 2:
        return _MatmulTile(rows=16, outputs=64, splits=1, stages=2)
    if len(x) > 64:
        return _MatmulTile(rows=128, outputs=64, splits=1, stages=3)
    num_rows = 16 if len(x) <= 16 else 64
    is_large = weight.bits == 8 and weight.outputs >= 1 << 14
    return _MatmulTile(rows=num_rows, outputs=64, splits=1 if is_large else 4, stages=4)


def weight_arguments(weight: Weight, capability: int) -> dict[str, Any]:
    """Return the keyword arguments that describe a weight to a matmul kernel.

    A kernel does not read the scales or zeros that a weight lacks, so any tensor stands in.
    """
    scales = weight.data if weight.scales is None else weight.scales
    return {
        "weights": weight.data,
        "scales": scales,
        "zeros": weight.data if weight.zeros is None else weight.zeros,
        "microscales": weight.data if weight.microscales is None else weight.microscales,
        "OUTPUTS": weight.outputs,
        "INPUTS": weight.inputs,
        "BITS": weight.bits,
        "FLOAT": weight.code_type in ("fp4", "fp8"),
        "GROUP": weight.group,
        "GROUPS": scales.shape[-1],
        "NATIVE": capability >= MIN_FP8_CAPABILITY,
    }


def fused_matmul(x: Tensor, weight: Weight, capability: int, add_to: Tensor | None) -> Tensor:
    """Multiply by a weight that is dequantised a tile at a time, in registers.

    The columns of `x` must already be in the weight's order.
    """
    tile = _choose_tile(x, weight)
    num_rows = len(x)
    out = x.new_empty(num_rows, weight.outputs) if add_to is None else add_to
    needs_sum = tile.splits > 1 or add_to is not None
    parts = out
    if needs_sum:
        parts = x.new_empty(num_rows, tile.splits, weight.outputs, dtype=torch.float32)
    grid = (cdiv(num_rows, tile.rows), cdiv(weight.outputs, tile.outputs), tile.splits)
    kernels.quantised_matmul[grid](
        parts,
        x,
        num_rows,
        **weight_arguments(weight, capability),
        M=tile.rows,
        N=tile.outputs,
        SPLITS=tile.splits,
        num_warps=4,
        num_stages=tile.stages,
    )
    if needs_sum:
        rowwise.sum_parts(out, parts, tile.splits, accumulate=add_to is not None)
    return out


def dequantise(weight: Weight, dtype: torch.dtype, capability: int) -> Weight:
    """Return a temporary copy of the weight in `dtype`. Its columns keep their order."""
    data = weight.data.new_empty(weight.outputs, weight.inputs, dtype=dtype)
    grid = (cdiv(weight.inputs, SPAN), cdiv(weight.outputs, _DEQUANTISED_OUTPUTS))
    kernels.dequantise[grid](data, **weight_arguments(weight, capability), N=_DEQUANTISED_OUTPUTS)
    return Weight(data, weight.outputs, weight.inputs, weight.bias)


def suits_fp8_matmul(x: Tensor, weight: Weight, capability: int) -> bool:
    """Return whether torch has an FP8 matmul for these operands, and it is the faster way."""
    if weight.code_type != "fp8" or x.dtype is not torch.bfloat16:
        return False
    if len(x) <= _MAX_ROWS_WITHOUT_FP8_MATMUL:
        return False
    if weight.block_scales is not None:
        return capability == 90
    is_per_channel = weight.group >= weight.inputs
    is_aligned = math.gcd(weight.outputs, weight.inputs) % 16 == 0
    return capability >= MIN_FP8_CAPABILITY and is_per_channel and is_aligned


def fp8_matmul(x: Tensor, weight: Weight) -> Tensor:
    """Multiply with torch's FP8 matmul. `x` is quantised as the weight is: by block, or by row."""
    assert weight.scales is not None
    num_rows, width = x.shape
    if weight.block_scales is None:
        codes, scales = _quantise_activations(x, group_size=width, groups_at_once=1)
        x_scales = scales.view(-1, 1)
        x_scaling = ScalingType.RowWise
        weight_scales = weight.scales.view(-1).view(1, -1)
        weight_scaling = ScalingType.RowWise
    else:
        codes, scales = _quantise_activations(x, FP8_BLOCK, FP8_BLOCKS_AT_ONCE)
        x_scales = scales.T
        x_scaling = ScalingType.BlockWise1x128
        weight_scales = weight.block_scales.T
        weight_scaling = ScalingType.BlockWise128x128
    y = functional.scaled_mm(
        codes.view(FP8),
        weight.data.view(FP8).T,
        x_scales,
        x_scaling,
        weight_scales,
        weight_scaling,
        output_dtype=x.dtype,
        use_fast_accum=weight.block_scales is None,
    )
    return y[:num_rows]


def _quantise_activations(x: Tensor, group_size: int, groups_at_once: int) -> tuple[Tensor, Tensor]:
    """Return FP8 codes, and scales of [groups, rows]. The rows are padded to `groups_at_once`."""
    num_rows, width = x.shape
    padded_rows = num_rows + -num_rows % groups_at_once
    num_groups = width // group_size
    codes = x.new_empty(padded_rows, width, dtype=torch.uint8)
    scales = x.new_empty(num_groups, padded_rows, dtype=torch.float32)
    padded_group = next_power_of_2(group_size)
    kernels.quantise[padded_rows, num_groups // groups_at_once](
        codes,
        scales,
        x,
        num_rows,
        WIDTH=width,
        GROUP=group_size,
        PADDED=padded_group,
        AT_ONCE=groups_at_once,
        num_warps=min(16, cdiv(padded_group, 1024)),
    )
    return codes, scales

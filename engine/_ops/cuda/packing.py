"""Packs matrices for the Triton kernels, which read a quantised weight's scales group by group."""

from msgspec.structs import replace
from torch import Tensor

from engine._ops.operands import Weight
from engine._ops.packing import WeightPacker
from engine._ops.quantised_matrix import Matrix

FP8_BLOCK = 128  # cuBLAS's block-scaled matmul has a scale for each square of this side.
FP8_BLOCKS_AT_ONCE = 4  # cuBLAS takes those scales, and the rows, in fours.


class TritonPacker(WeightPacker):
    """Packs as for torch, but stores each group's scales, and its zeros, side by side."""

    def pack(self, matrix: Matrix, bias: Tensor | None = None, int8: bool = False) -> Weight:
        weight = super().pack(matrix, bias, int8)
        if weight.scales is None:
            return weight
        scales = weight.scales.mT.contiguous().mT
        zeros = None if weight.zeros is None else weight.zeros.mT.contiguous().mT
        block_scales = _block_scales(weight, scales)
        return replace(weight, scales=scales, zeros=zeros, block_scales=block_scales)


def _block_scales(weight: Weight, scales: Tensor) -> Tensor | None:
    """Return one scale for each 128 x 128 block, if the weight is FP8 in whole blocks of these."""
    if weight.code_type != "fp8" or weight.group != FP8_BLOCK or scales.ndim != 2:
        return None
    if weight.outputs % FP8_BLOCK or weight.inputs % (FP8_BLOCK * FP8_BLOCKS_AT_ONCE):
        return None
    first_rows = scales[::FP8_BLOCK].contiguous()
    is_uniform = first_rows.repeat_interleave(FP8_BLOCK, 0).equal(scales)
    return first_rows if is_uniform else None

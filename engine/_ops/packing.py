"""Packs a checkpoint's matrices into the `Weight`s that the torch kernels read."""

import math
from types import EllipsisType

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from engine._ops.operands import Weight
from engine._ops.quantised_matrix import (
    MICRO_GROUP_SIZE,
    SPAN,
    Matrix,
    QuantisedMatrix,
    dequantise,
    to_int8,
)


class WeightPacker:
    """Puts matrices on the device, row by row. Kernels that need another layout subclass this."""

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self._device = torch.device(device)
        self._dtype = dtype

    def pack(self, matrix: Matrix, bias: Tensor | None = None, int8: bool = False) -> Weight:
        """Pack a matrix of [outputs, inputs], or of [experts, outputs, inputs].

        A quantised matrix stays quantised. With `int8`, any other is rounded to int8.
        """
        num_outputs, num_inputs = matrix.shape[-2:]
        if bias is not None:
            bias = self._copy(bias, self._dtype)
        if isinstance(matrix, Tensor):
            return Weight(self._pack_floats(matrix, int8), num_outputs, num_inputs, bias)

        order = None if matrix.order is None else matrix.order.to(self._device, torch.int32)
        header = Weight(
            data=torch.empty(0),
            outputs=num_outputs,
            inputs=num_inputs,
            bias=bias,
            code_type=matrix.code_type,
            group=matrix.group,
            order=order,
        )
        return self._pack_quantised(matrix, header)

    def pack_banded(self, matrix: Tensor) -> Weight:
        """Pack a matrix in which neighbouring outputs use only one run of the inputs."""
        return self.pack(matrix)

    def _pack_floats(self, matrix: Tensor, int8: bool) -> Tensor:
        """Return `Weight.data`. Here, `int8` only rounds the values, and saves no memory."""
        if int8:
            codes, scales = to_int8(matrix)
            matrix = (codes * scales.float()).flatten(-2)[..., : matrix.shape[-1]]
        return self._copy(matrix, self._dtype)

    def _pack_quantised(self, matrix: QuantisedMatrix, header: Weight) -> Weight:
        """Return `header` with the matrix's codes and all their scales filled in.

        Two 4-bit codes share a byte. Of a span of 128 inputs, input `i` is in the low nibble of
        byte `i`, and input `64 + i` is in its high nibble.
        """
        codes = matrix.codes
        if header.bits == 4:
            padded = functional.pad(codes, (0, -header.inputs % SPAN))
            low, high = padded.unflatten(-1, (-1, SPAN)).chunk(2, -1)
            codes = (low | high << 4).flatten(-2)
        microscales = matrix.microscales
        if microscales is not None:  # They are padded to whole spans too.
            num_padding = -microscales.shape[-1] % (SPAN // MICRO_GROUP_SIZE)
            microscales = self._copy(functional.pad(microscales, (0, num_padding)))
        return replace(
            header,
            data=self._copy(codes),
            scales=self._copy(matrix.scales),
            zeros=None if matrix.zeros is None else self._copy(matrix.zeros),
            microscales=microscales,
        )

    def _copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)


def unpack(weight: Weight, dtype: torch.dtype, expert: int | EllipsisType = ...) -> Tensor:
    """Return the matrix of a weight that `WeightPacker` has packed, or that of one expert.

    A quantised weight is dequantised to `dtype`, anew in each call.
    """
    if weight.scales is None:
        return weight.data[expert]
    codes = weight.data[expert]
    if weight.bits == 4:
        spans = codes.unflatten(1, (-1, SPAN // 2))
        codes = torch.cat([spans & 15, spans >> 4], -1).flatten(1)[:, : weight.inputs]
    microscales = None
    if weight.microscales is not None:
        microscales = weight.microscales[expert][:, : math.ceil(weight.inputs / MICRO_GROUP_SIZE)]
    matrix = QuantisedMatrix(
        codes=codes,
        scales=weight.scales[expert],
        zeros=None if weight.zeros is None else weight.zeros[expert],
        group=weight.group,
        order=weight.order,
        microscales=microscales,
        is_int8=weight.code_type == "int8",
    )
    return dequantise(matrix).to(dtype)

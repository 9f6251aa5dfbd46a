"""Packs matrices into the panels that the C kernels read.

A panel holds the weights of `2 * lanes` outputs, where `lanes` is the number of floats in a SIMD
vector. It is stored input by input, so that a kernel reads it in order. With two lanes, the four
outputs `a`, `b`, `c` and `d` lie as

    a0 b0 c0 d0  a1 b1 c1 d1 ...

The fp32 kernels read bf16 weights with the two halves of a panel interleaved, as `a0 c0 b0 d0`.
They then get both vectors in fp32 from one load, with one shift and one mask. The bf16 kernels
multiply two inputs at once, so they read

    a0 a1 b0 b1 c0 c1 d0 d1  a2 a3 b2 b3 ...
"""

import math

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from engine._ops.cpu.variants import Variant
from engine._ops.operands import Weight
from engine._ops.packing import WeightPacker
from engine._ops.quantised_matrix import (
    DEFAULT_GROUP_SIZE,
    MICRO_GROUP_SIZE,
    QuantisedMatrix,
    to_int8,
)

_ROWS_AT_ONCE = 1024  # A large matrix is converted in pieces, which bounds the temporary memory.


class PanelPacker(WeightPacker):
    """Packs matrices for one variant of the C kernels."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self._lanes = variant.lanes
        self._depth = variant.depth
        self._panel_size = 2 * variant.lanes

    def pack_banded(self, matrix: Tensor) -> Weight:
        """Pack the matrix, and note the range of inputs that each panel uses, in whole vectors."""
        vector_size = self._lanes * self._depth
        bands = []
        for panel in matrix.split(self._panel_size):
            used_inputs = panel.any(0).nonzero().flatten().tolist() or [0]
            start = used_inputs[0] // vector_size * vector_size
            end = math.ceil((used_inputs[-1] + 1) / vector_size) * vector_size
            bands.append((start, min(end, matrix.shape[1])))
        return replace(self.pack(matrix), bands=torch.tensor(bands, dtype=torch.int32))

    def _pack_floats(self, matrix: Tensor, int8: bool) -> Tensor:
        num_padding_rows = -matrix.shape[-2] % self._panel_size
        if num_padding_rows:
            matrix = functional.pad(matrix, (0, 0, 0, num_padding_rows))
        matrix = matrix.flatten(0, -2)  # The experts' panels follow one another.
        if int8:
            return torch.cat([self._int8_panels(rows) for rows in matrix.split(_ROWS_AT_ONCE)])
        if self._depth == 1:
            return self._panels(_to_16_bits_if_exact(matrix))
        return self._paired_panels(matrix.bfloat16())

    def _paired_panels(self, matrix: Tensor) -> Tensor:
        """Rearrange bf16 as [panels, pairs of inputs, the outputs of a panel, a pair]."""
        if matrix.shape[1] % 2 or matrix.storage_offset() % 2:  # A pair must be a whole word.
            matrix = functional.pad(matrix, (0, matrix.shape[1] % 2))
        words = matrix.flatten().contiguous().view(torch.int32).view(len(matrix), -1)
        panels = self._panels(words).view(torch.bfloat16)
        return panels.view(len(panels), -1, self._panel_size, 2)

    def _panels(self, matrix: Tensor) -> Tensor:
        """Rearrange [outputs, inputs] as [panels, inputs, the outputs of a panel]."""
        halves = matrix.reshape(-1, 2, self._lanes, matrix.shape[1])
        if matrix.dtype is torch.bfloat16:
            by_input = halves.permute(0, 3, 2, 1)
        else:
            by_input = halves.permute(0, 3, 1, 2)
        return by_input.clone(memory_format=torch.contiguous_format).flatten(2)

    def _int8_panels(self, matrix: Tensor) -> Tensor:
        """Return int8 panels, in which each group of inputs starts with its scales."""
        codes, scales = to_int8(matrix)
        scale_bytes = self._panels(scales.flatten(1)).view(torch.int8)
        num_panels, num_groups, _ = scale_bytes.shape
        code_bytes = self._panels(codes.flatten(1)).view(num_panels, num_groups, -1)
        return torch.cat([scale_bytes, code_bytes], 2)

    def _pack_quantised(self, matrix: QuantisedMatrix, header: Weight) -> Weight:
        """Lay out the codes as `native/grouped.h` describes.

        Each group of a panel starts with a 32-bit word for each output, and its codes follow.
        """
        group_size = math.gcd(matrix.group, DEFAULT_GROUP_SIZE)
        matrix = matrix.regrouped(group_size)
        num_padding_rows = -header.outputs % self._panel_size
        num_padding_columns = -header.inputs % group_size

        words = matrix.scales.contiguous().view(torch.int32)
        if matrix.zeros is not None:
            # The zero point takes the scale's lowest bits, which a 16-bit scale does not use.
            step = 1 << header.bits
            words = ((words + step // 2) & -step) | matrix.zeros
        words = functional.pad(words, (0, 0, 0, num_padding_rows))
        words = words.reshape(-1, self._panel_size, words.shape[-1])
        num_panels, _, num_groups = words.shape

        codes = functional.pad(matrix.codes, (0, num_padding_columns, 0, num_padding_rows))
        codes = codes.reshape(num_panels, 2, self._lanes, -1)
        # A 32-bit lane holds the codes of its two outputs for two 8-bit inputs, or four 4-bit ones.
        if header.bits == 8:
            lanes = _byte_lanes(codes)
        else:
            lanes = (codes[:, 0] | codes[:, 1] << 4).unflatten(2, (-1, 4)).transpose(1, 2)
            if self._depth == 2:  # Each pair of inputs comes from the two halves of a lane.
                lanes = lanes[..., [0, 2, 1, 3]]
        if matrix.microscales is not None:
            num_padding = num_groups * group_size // MICRO_GROUP_SIZE - matrix.microscales.shape[-1]
            microscales = functional.pad(matrix.microscales, (0, num_padding, 0, num_padding_rows))
            # One vector has two microscales of each output, and comes before the codes of both.
            vectors = _byte_lanes(microscales.reshape(num_panels, 2, self._lanes, -1)).flatten(2)
            lanes = torch.cat([vectors, lanes.reshape(*vectors.shape[:2], -1)], dim=2)

        word_bytes = words.mT.contiguous().view(torch.uint8)
        data = torch.cat([word_bytes, lanes.reshape(num_panels, num_groups, -1)], dim=2)
        return replace(header, data=data, group=group_size)


def _byte_lanes(values: Tensor) -> Tensor:
    """Rearrange [panels, 2, lanes, inputs] as [panels, pairs of inputs, lanes, a pair, 2]."""
    pairs: Tensor = values.unflatten(3, (-1, 2))
    return pairs.permute(0, 3, 2, 4, 1)


def panel_rows(weight: Weight, rows: Tensor, variant: Variant) -> Tensor:
    """Return these rows of the [outputs, inputs] matrix of a weight that is not quantised."""
    lanes = variant.lanes
    panels, slots = np.divmod(rows.numpy(), 2 * lanes)
    if variant.depth == 1 and weight.data.dtype is torch.bfloat16:
        slots = slots % lanes * 2 + slots // lanes
    # Torch would wake its threads for this, and they would then spin on the kernels' cores.
    # NumPy has no bf16, so it copies the bits.
    bits = weight.data.view(torch.int16 if weight.data.itemsize == 2 else torch.int32).numpy()
    gathered = torch.from_numpy(bits[panels, :, slots]).view(weight.data.dtype)
    return gathered.flatten(1)[:, : weight.inputs]


def _to_16_bits_if_exact(matrix: Tensor) -> Tensor:
    """Return the matrix in 16 bits if that changes no value, and otherwise in fp32."""
    if matrix.dtype in (torch.bfloat16, torch.float16):
        return matrix
    for dtype in (torch.bfloat16, torch.float16):
        rounded = matrix.to(dtype)
        if all(map(torch.equal, rounded.split(_ROWS_AT_ONCE), matrix.split(_ROWS_AT_ONCE))):
            return rounded
    return matrix.float()

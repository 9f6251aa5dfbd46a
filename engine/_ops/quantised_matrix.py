"""The one form in which every scheme's quantised matrices pass from a checkpoint to a packer."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
MIN_GROUP_SIZE = 32  # The kernels take groups whose size is a multiple of this.
DEFAULT_GROUP_SIZE = 128
INT8_GROUP_SIZE = 32  # This many inputs share a scale under `quantization=int8`.
INT4_GROUP_SIZE = 64  # With its scale and zero point, a weight then takes 4.5 bits on a CPU.
SPAN = 128  # The 4-bit codes of this many inputs are packed together.
MICRO_GROUP_SIZE = 16  # This many inputs share a microscale in FP4.

CodeType = Literal["int4", "int8", "fp4", "fp8"]
CODE_BITS = MappingProxyType({"int4": 4, "int8": 8, "fp4": 4, "fp8": 8})


class QuantisedMatrix(msgspec.Struct, frozen=True):
    """A matrix of 4-bit or 8-bit codes, with a scale for each group of inputs.

        code type    has            a weight is
        int4, int8   zeros          (code - zero) * scale
        fp8                         e4m3(code) * scale
        fp4          microscales    e2m1(code) * (e4m3(microscale) * scale)

    In FP4 a whole row is one group. Its scale is NVFP4's global scale, which may thus differ
    between the modules of a fused layer. Each tensor has a row for each output, and for experts an
    axis before that.
    """

    codes: Tensor  # uint8 [outputs, inputs], one code in each byte
    scales: Tensor  # fp32 [outputs, groups]
    zeros: Tensor | None  # uint8 [outputs, groups]
    group: int  # This many inputs share a scale. The last group may be short.
    order: Tensor | None = None  # If the columns are sorted by group, this has each one's input.
    microscales: Tensor | None = None  # uint8 [outputs, inputs / MICRO_GROUP_SIZE]
    is_int8: bool = False  # The codes and zeros go up to 255, and not to 15.

    @property
    def code_type(self) -> CodeType:
        if self.zeros is not None:
            return "int8" if self.is_int8 else "int4"
        return "fp8" if self.microscales is None else "fp4"

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def regrouped(self, group_size: int) -> "QuantisedMatrix":
        """Return the same weights in groups of a size that divides the present one."""
        if group_size == self.group:
            return self
        num_groups = math.ceil(self.shape[-1] / group_size)
        old_groups = torch.arange(num_groups, device=self.codes.device) * group_size // self.group
        zeros = None if self.zeros is None else self.zeros[..., old_groups]
        return replace(self, scales=self.scales[..., old_groups], zeros=zeros, group=group_size)


Matrix = Tensor | QuantisedMatrix


def dequantise(matrix: Matrix) -> Tensor:
    """Return a quantised matrix in fp32, and any other as it is.

    The only rounding is that of multiplying by the scales.
    """
    if isinstance(matrix, Tensor):
        return matrix
    num_inputs = matrix.shape[-1]
    scales = matrix.scales
    group_size = min(matrix.group, num_inputs)
    if matrix.microscales is not None:
        scales = matrix.microscales.view(FP8).float().mul_(scales)
        group_size = MICRO_GROUP_SIZE
    padded = functional.pad(matrix.codes, (0, -num_inputs % group_size))
    codes = padded.unflatten(-1, (-1, group_size))
    values: Tensor
    if matrix.microscales is not None:
        values = _from_fp4(codes)
    elif matrix.zeros is None:
        values = codes.view(FP8).float()
    else:
        values = codes.float().sub_(matrix.zeros[..., None])
    values = values.mul_(scales[..., None]).flatten(-2)[..., :num_inputs]
    if matrix.order is None:
        return values
    return values[..., matrix.order.argsort()]


def _from_fp4(codes: Tensor) -> Tensor:
    """Return the values of e2m1 codes: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and then their negatives."""
    # In the same places of an e4m3 number, the bits are worth 64 times less.
    moved = (codes & 7) << 2 | (codes & 8) << 4
    return moved.view(FP8).float().mul_(64)


def to_fp8(matrix: Tensor) -> QuantisedMatrix:
    """Quantise a matrix to FP8, with one scale for each output."""
    peaks = matrix.abs().amax(-1, keepdim=True).float()
    scales = peaks.clamp(min=1e-30) / torch.finfo(FP8).max
    codes = (matrix / scales).to(FP8).view(torch.uint8)
    return QuantisedMatrix(codes, scales, None, per_channel_group_size(matrix.shape[-1]))


def to_int4(matrix: Tensor) -> QuantisedMatrix:
    """Quantise a matrix to 4 bits, so that each group's 16 codes span its values and zero."""
    num_inputs = matrix.shape[-1]
    padded = functional.pad(matrix.float(), (0, -num_inputs % INT4_GROUP_SIZE))
    groups = padded.unflatten(-1, (-1, INT4_GROUP_SIZE))
    lowest = groups.amin(-1, keepdim=True).clamp(max=0)
    highest = groups.amax(-1, keepdim=True).clamp(min=0)
    # A scale has only bf16's digits, as the CPU's kernels keep the zero point in the others.
    scales = ((highest - lowest) / 15).clamp(min=1e-30).bfloat16().float()
    zeros = (-lowest / scales).round().clamp(max=15)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).byte()
    return QuantisedMatrix(
        codes=codes.flatten(-2)[..., :num_inputs],
        scales=scales[..., 0],
        zeros=zeros[..., 0].byte(),
        group=INT4_GROUP_SIZE,
    )


def to_int8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 codes of [outputs, groups, INT8_GROUP_SIZE], and each group's scale in bf16."""
    padded = functional.pad(matrix.float(), (0, -matrix.shape[-1] % INT8_GROUP_SIZE))
    groups = padded.unflatten(-1, (-1, INT8_GROUP_SIZE))
    peaks = groups.abs().amax(-1, keepdim=True)
    # The scale is raised by one step of bf16, so that rounding it cannot push a code past 127.
    scales = (peaks * (1.004 / 127)).clamp(min=1e-30).bfloat16()
    return (groups / scales).round().to(torch.int8), scales


def as_bytes(tensor: Tensor) -> Tensor:
    """View an FP8 tensor as bytes, as not every device can index or load FP8. Keep any other."""
    return tensor.view(torch.uint8) if tensor.dtype is FP8 else tensor


def per_channel_group_size(num_inputs: int) -> int:
    """Return the group size of a matrix that has one scale for each output."""
    return num_inputs + -num_inputs % DEFAULT_GROUP_SIZE


def rows_of(matrix: Matrix, rows: Tensor | slice) -> Matrix:
    """Return the matrix of these outputs alone."""
    if isinstance(matrix, Tensor):
        return matrix[..., rows, :]
    zeros = None if matrix.zeros is None else matrix.zeros[..., rows, :]
    microscales = None if matrix.microscales is None else matrix.microscales[..., rows, :]
    return replace(
        matrix,
        codes=matrix.codes[..., rows, :],
        scales=matrix.scales[..., rows, :],
        zeros=zeros,
        microscales=microscales,
    )


def columns_of(matrix: Matrix, columns: slice) -> Matrix:
    """Return the matrix of these inputs alone. It is dequantised if the cut would mix groups."""
    if columns.start == 0 and columns.stop == matrix.shape[-1]:
        return matrix
    if isinstance(matrix, Tensor) or matrix.order is not None:
        return dequantise(matrix)[..., columns]
    if matrix.microscales is not None:
        if columns.start % MICRO_GROUP_SIZE:
            return dequantise(matrix)[..., columns]
        first = columns.start // MICRO_GROUP_SIZE
        microscales = matrix.microscales[..., first : math.ceil(columns.stop / MICRO_GROUP_SIZE)]
        return replace(matrix, codes=matrix.codes[..., columns], microscales=microscales)
    if matrix.scales.shape[-1] == 1:
        return replace(matrix, codes=matrix.codes[..., columns])

    # Make the groups so small that one of them starts at the cut.
    group_size = math.gcd(matrix.group, columns.start)
    if group_size % MIN_GROUP_SIZE:
        return dequantise(matrix)[..., columns]
    matrix = matrix.regrouped(group_size)
    groups = slice(columns.start // group_size, math.ceil(columns.stop / group_size))
    zeros = None if matrix.zeros is None else matrix.zeros[..., groups]
    codes = matrix.codes[..., columns]
    return replace(matrix, codes=codes, scales=matrix.scales[..., groups], zeros=zeros)


def join(matrices: Sequence[Matrix], experts: bool = False) -> Matrix:
    """Concatenate the outputs of matrices, or with `experts`, stack them along a new first axis.

    The result is quantised only if all of them have integer codes, or all FP8, or all FP4. It has
    the widest of their codes, and the smallest of their groups.
    """
    if len(matrices) == 1 and not experts:
        return matrices[0]
    combine = torch.stack if experts else torch.cat
    quantised = [matrix for matrix in matrices if isinstance(matrix, QuantisedMatrix)]
    if len(quantised) < len(matrices) or not _can_stay_quantised(quantised, experts):
        device = quantised[0].codes.device if quantised else None
        return combine([dequantise(matrix).to(device) for matrix in matrices])

    group_size = math.gcd(*(matrix.group for matrix in quantised))
    quantised = [matrix.regrouped(group_size) for matrix in quantised]
    zeros = [matrix.zeros for matrix in quantised if matrix.zeros is not None]
    microscales = [matrix.microscales for matrix in quantised if matrix.microscales is not None]
    return QuantisedMatrix(
        codes=combine([matrix.codes for matrix in quantised]),
        scales=combine([matrix.scales for matrix in quantised]),
        zeros=combine(zeros) if zeros else None,
        group=group_size,
        order=quantised[0].order,
        microscales=combine(microscales) if microscales else None,
        is_int8=any(matrix.is_int8 for matrix in quantised),
    )


def _can_stay_quantised(matrices: list[QuantisedMatrix], experts: bool) -> bool:
    first = matrices[0]
    if not all(_have_same_format(matrix, first) for matrix in matrices):
        return False
    return not experts or first.order is None  # The experts' kernels do not reorder their inputs.


def _have_same_format(a: QuantisedMatrix, b: QuantisedMatrix) -> bool:
    are_integers = a.zeros is not None and b.zeros is not None
    if a.code_type != b.code_type and not are_integers:
        return False
    if a.order is None or b.order is None:
        return a.order is b.order
    return a.order.equal(b.order)

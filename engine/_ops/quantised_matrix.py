"""The one form in which every scheme's quantised matrices pass from a checkpoint to a packer."""

import math
from collections.abc import Sequence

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


class QuantisedMatrix(msgspec.Struct, frozen=True):
    """A matrix of 4-bit or FP8 codes, with a scale for each group of inputs.

    A weight is `(code - zero) * scale`. Without zeros, it is its code read as FP8, times its
    scale. Each tensor has a row for each output, and for experts an axis before that.
    """

    codes: Tensor  # uint8 [outputs, inputs], one code in each byte
    scales: Tensor  # fp32 [outputs, groups]
    zeros: Tensor | None  # uint8 [outputs, groups]
    group: int  # This many inputs share a scale. The last group may be short.
    order: Tensor | None = None  # If the columns are sorted by group, this has each one's input.

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def regrouped(self, group_size: int) -> "QuantisedMatrix":
        """Return the same weights in groups of a size that divides the present one."""
        num_groups = math.ceil(self.shape[-1] / group_size)
        old_groups = torch.arange(num_groups, device=self.codes.device) * group_size // self.group
        zeros = None if self.zeros is None else self.zeros[..., old_groups]
        return replace(self, scales=self.scales[..., old_groups], zeros=zeros, group=group_size)


Matrix = Tensor | QuantisedMatrix


def dequantise(matrix: Matrix) -> Tensor:
    """Return a quantised matrix in fp32, and any other as it is.

    The only rounding is that of multiplying by the scale.
    """
    if isinstance(matrix, Tensor):
        return matrix
    num_inputs = matrix.shape[-1]
    group_size = min(matrix.group, num_inputs)
    padded = functional.pad(matrix.codes, (0, -num_inputs % group_size))
    codes = padded.unflatten(-1, (-1, group_size))
    values: Tensor
    if matrix.zeros is None:
        values = codes.view(FP8).float()
    else:
        values = codes.float().sub_(matrix.zeros[..., None])
    values = values.mul_(matrix.scales[..., None]).flatten(-2)[..., :num_inputs]
    if matrix.order is None:
        return values
    return values[..., matrix.order.argsort()]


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
    return replace(
        matrix, codes=matrix.codes[..., rows, :], scales=matrix.scales[..., rows, :], zeros=zeros
    )


def columns_of(matrix: Matrix, columns: slice) -> Matrix:
    """Return the matrix of these inputs alone. It is dequantised if the cut would mix groups."""
    if columns.start == 0 and columns.stop == matrix.shape[-1]:
        return matrix
    if isinstance(matrix, Tensor) or matrix.order is not None:
        return dequantise(matrix)[..., columns]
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
    return QuantisedMatrix(codes, matrix.scales[..., groups], zeros, group_size)


def join(matrices: Sequence[Matrix], experts: bool = False) -> Matrix:
    """Concatenate the outputs of matrices, or with `experts`, stack them along a new first axis.

    The result is quantised only if all of them are quantised in the same way.
    """
    if len(matrices) == 1 and not experts:
        return matrices[0]
    combine = torch.stack if experts else torch.cat
    quantised = [matrix for matrix in matrices if isinstance(matrix, QuantisedMatrix)]
    if len(quantised) < len(matrices) or not _can_stay_quantised(quantised, experts):
        device = quantised[0].codes.device if quantised else None
        return combine([dequantise(matrix).to(device) for matrix in matrices])

    zeros = [matrix.zeros for matrix in quantised if matrix.zeros is not None]
    return QuantisedMatrix(
        codes=combine([matrix.codes for matrix in quantised]),
        scales=combine([matrix.scales for matrix in quantised]),
        zeros=combine(zeros) if zeros else None,
        group=quantised[0].group,
        order=quantised[0].order,
    )


def _can_stay_quantised(matrices: list[QuantisedMatrix], experts: bool) -> bool:
    first = matrices[0]
    if not all(_have_same_format(matrix, first) for matrix in matrices):
        return False
    return not experts or first.order is None  # The experts' kernels do not reorder their inputs.


def _have_same_format(a: QuantisedMatrix, b: QuantisedMatrix) -> bool:
    if a.group != b.group or (a.zeros is None) != (b.zeros is None):
        return False
    if a.order is None or b.order is None:
        return a.order is b.order
    return a.order.equal(b.order)

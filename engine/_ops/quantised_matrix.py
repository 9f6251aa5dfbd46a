"""Quantised matrices on their way from a checkpoint to the ops, in one form for every scheme."""

import math
from collections.abc import Sequence

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

FP8 = torch.float8_e4m3fn
LEAST_GROUP, USUAL_GROUP = 32, 128  # the kernels take multiples of the first
SPAN = 128  # inputs whose levels of 4 bits are packed together


class Narrow(msgspec.Struct, frozen=True):
    """A weight is (level - zero) * scale, or without zeros, its byte as FP8 times its scale.

    Each tensor has a row for each output, and for experts an axis before that.
    """

    levels: Tensor  # uint8 [outputs, inputs], a byte each
    scales: Tensor  # fp32 [outputs, groups]
    zeros: Tensor | None  # uint8 [outputs, groups]
    group: int  # inputs that share a scale. The last group may be short
    order: Tensor | None = None  # the input of each column, if the columns are sorted by group

    @property
    def shape(self) -> torch.Size:
        return self.levels.shape

    def regrouped(self, group: int) -> "Narrow":
        """Into groups whose size divides that of these."""
        count = -(-self.shape[-1] // group)
        owners = torch.arange(count, device=self.levels.device) * group // self.group
        zeros = None if self.zeros is None else self.zeros[..., owners]
        return replace(self, scales=self.scales[..., owners], zeros=zeros, group=group)


Matrix = Tensor | Narrow


def widen(matrix: Matrix) -> Tensor:
    """A quantised one becomes fp32, with no rounding but that of one product."""
    if isinstance(matrix, Tensor):
        return matrix
    inputs, group = matrix.shape[-1], min(matrix.group, matrix.shape[-1])
    levels = torch.nn.functional.pad(matrix.levels, (0, -inputs % group)).unflatten(-1, (-1, group))
    values: Tensor
    if matrix.zeros is None:
        values = levels.view(FP8).float()
    else:
        values = levels.float().sub_(matrix.zeros[..., None])
    values = values.mul_(matrix.scales[..., None]).flatten(-2)[..., :inputs]
    return values if matrix.order is None else values[..., matrix.order.argsort()]


def to_fp8(matrix: Tensor) -> Narrow:
    """With one scale for each output."""
    scales = matrix.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / torch.finfo(FP8).max
    levels = (matrix / scales).to(FP8).view(torch.uint8)
    return Narrow(levels, scales, None, whole_row(matrix.shape[-1]))


def as_bytes(tensor: Tensor) -> Tensor:
    """If it is FP8, which not every device can index or load."""
    return tensor.view(torch.uint8) if tensor.dtype is FP8 else tensor


def whole_row(inputs: int) -> int:
    """The group of a matrix that has one scale for each output."""
    return inputs + -inputs % USUAL_GROUP


def rows_of(matrix: Matrix, rows: Tensor | slice) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[..., rows, :]
    zeros = None if matrix.zeros is None else matrix.zeros[..., rows, :]
    levels, scales = matrix.levels[..., rows, :], matrix.scales[..., rows, :]
    return replace(matrix, levels=levels, scales=scales, zeros=zeros)


def columns_of(matrix: Matrix, columns: slice) -> Matrix:
    """Widened, if the cut would mix groups."""
    if (columns.start, columns.stop) == (0, matrix.shape[-1]):
        return matrix
    if isinstance(matrix, Tensor) or matrix.order is not None:
        return widen(matrix)[..., columns]
    if matrix.scales.shape[-1] == 1:
        return replace(matrix, levels=matrix.levels[..., columns])
    if (group := math.gcd(matrix.group, columns.start)) % LEAST_GROUP:
        return widen(matrix)[..., columns]
    fine, kept = matrix.regrouped(group), slice(columns.start // group, -(-columns.stop // group))
    zeros = None if fine.zeros is None else fine.zeros[..., kept]
    return Narrow(fine.levels[..., columns], fine.scales[..., kept], zeros, group)


def join(matrices: Sequence[Matrix], experts: bool = False) -> Matrix:
    """One below the other, or one for each expert. Unless they are alike, they are widened."""
    if len(matrices) == 1 and not experts:
        return matrices[0]
    together = torch.stack if experts else torch.cat
    first, narrow = matrices[0], [each for each in matrices if isinstance(each, Narrow)]
    alike = len(narrow) == len(matrices) and all(_alike(each, narrow[0]) for each in narrow)
    if isinstance(first, Narrow) and alike and not (experts and first.order is not None):
        levels, scales = together([e.levels for e in narrow]), together([e.scales for e in narrow])
        zeros = [each.zeros for each in narrow if each.zeros is not None]
        return Narrow(levels, scales, together(zeros) if zeros else None, first.group, first.order)
    device = narrow[0].levels.device if narrow else None
    return together([widen(each).to(device) for each in matrices])


def _alike(a: Narrow, b: Narrow) -> bool:
    if a.group != b.group or (a.zeros is None) != (b.zeros is None):
        return False
    return a.order is b.order if a.order is None or b.order is None else a.order.equal(b.order)

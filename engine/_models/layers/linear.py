"""A matmul. Only this and `Experts` know how a weight is stored, shared and adapted."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._ops.device import DeviceOps
from engine._ops.operands import Weight
from engine._ops.quantised_matrix import Matrix, columns_of, join, rows_of


def positions(*parts: tuple[int, slice]) -> Tensor:
    """For `order`: of parts that lie one after another, each of that size, those slices."""
    starts = accumulate((size for size, _ in parts), initial=0)
    kept = (torch.arange(size)[some] + at for (size, some), at in zip(parts, starts, strict=False))
    return torch.cat(list(kept))


def _joined(parts: list[Matrix], order: Tensor | None) -> Matrix:
    """Rows that `order` leaves out are not read."""
    sizes = [each.shape[0] for each in parts]
    if order is None or order.equal(torch.arange(sum(sizes))):
        return join(parts)
    needed, places = order.unique(return_inverse=True)
    if len(needed) < sum(sizes):
        kept = torch.zeros(sum(sizes), dtype=torch.bool).index_fill_(0, needed, True)
        parts = [rows_of(each, some) for each, some in zip(parts, kept.split(sizes), strict=True)]
    return join(parts) if order.equal(needed) else rows_of(join(parts), places)


class Linear:
    """The modules named in `outputs`, each with that many, fused into one matmul.

    - `bias`: without a word on it, it has one if the checkpoint does.
    - `order`: the outputs that it gives, in that order.
    - `columns`: the inputs that it takes, where each rank takes some. Their results are summed.
    - `stored_as`: the module in which the checkpoint has them fused already.
    - `before_gelu`: it is called with `gelu`, which must come after an adapter's sum.
    """

    _adapted: tuple[Weight, Weight] | None = None
    _identity: Weight | None = None
    _partial = False

    def __init__(
        self,
        weights: Weights,
        outputs: Mapping[str, int],
        *inputs: int,
        bias: bool | None = None,
        order: Tensor | None = None,
        columns: slice | None = None,
        quantise: bool = True,
        stored_as: str | None = None,
        before_gelu: bool = False,
    ) -> None:
        outputs = {stored_as: sum(outputs.values())} if stored_as else outputs
        ops, self._adapters = weights.ops, weights.adapters
        matrix = _joined(
            [(weights / n).matrix(size, *inputs) for n, size in outputs.items()], order
        )
        matrix, biases = weights.maybe_quantise(matrix) if quantise else matrix, None
        if any(f"{name}.bias" in weights for name in outputs) if bias is None else bias:
            biases = torch.cat([weights.take(f"{n}.bias", size) for n, size in outputs.items()])
            biases = biases if order is None else biases[order]
        if columns is not None and ops.ranks.size > 1:
            self._partial, matrix = True, columns_of(matrix, columns)
            biases = None if ops.ranks.rank else biases
        self.pack(ops, matrix, biases, weights.int8 and quantise)
        if quantise:  # the others are heads, which see few rows, and routers, which are sensitive
            ops.prefill_weights.register(self._weight)

        modules = {weights.prefix + name: size for name, size in outputs.items()}
        if pair := self._adapters and self._adapters.take(modules, inputs[0]):
            down, up = pair
            down, up = down[:, columns or slice(None)], up if order is None else up[order]
            self._adapted = ops.packer.pack(down), ops.packer.pack_banded(up)
            if before_gelu:  # The kernels have GELU only as the end of a matmul.
                self._identity = ops.packer.pack(torch.eye(len(up)))

    @classmethod
    def of(cls, ops: DeviceOps, matrix: Tensor, bias: Tensor | None) -> Self:
        """For a matrix that is derived from the checkpoint's."""
        linear = cls.__new__(cls)
        linear.pack(ops, matrix, bias, int8=False)
        return linear

    def pack(self, ops: DeviceOps, matrix: Matrix, bias: Tensor | None, int8: bool) -> None:
        self._ops = ops
        self._kernels = ops.kernels
        self._weight = ops.packer.pack(matrix, bias, int8)
        self.size = matrix.shape.numel()

    def for_tower(self) -> Self:
        self._weight = self._ops.prefill_weights.for_tower(self._weight)
        return self

    def __call__(self, x: Tensor, add_to: Tensor | None = None, gelu: bool = False) -> Tensor:
        """It may give another tensor than `add_to`."""
        kernels = self._kernels
        if self._partial and self._ops.ranks.rank:
            add_to = None
        if self._adapted and self._adapters:
            down, up = self._adapted
            y = kernels.linear(x, self._weight, add_to)
            own = kernels.multiply(kernels.linear(x, down), self._adapters.masks[down.outputs])
            y = kernels.linear(own, up, y)
            if gelu:
                assert self._identity is not None and add_to is None
                y = kernels.linear(y, self._identity, gelu=True)
        else:
            y = kernels.linear(x, self._weight, add_to, gelu)
        return kernels.all_reduce(y) if self._partial else y

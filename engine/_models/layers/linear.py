"""The linear layer. The scheduler thread runs it, as does each other rank.

Only `Linear` and `Experts` know how a weight is stored, sharded and changed by LoRA adapters.
"""

from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from engine._models.adapters.matmul import LoraMatmul
from engine._models.checkpoint import Weights
from engine._ops.device import DeviceOps
from engine._ops.operands import Weight
from engine._ops.quantised_matrix import Matrix, columns_of, join, rows_of


def shard_indices(sections: Iterable[tuple[int, slice]]) -> Tensor:
    """Return the indices of a slice of each of several adjacent sections, for `Linear`'s `order`.

    Each section is its size and its slice. So `[(4, slice(2, 4)), (2, slice(1, 2))]` gives
    `[2, 3, 5]`.
    """
    indices = []
    start = 0
    for size, shard in sections:
        indices.append(torch.arange(start, start + size)[shard])
        start += size
    return torch.cat(indices)


def _join_rows(matrices: list[Matrix], order: Tensor | None) -> Matrix:
    """Concatenate matrices, and return the rows that `order` lists. No other row is read."""
    sizes = [matrix.shape[0] for matrix in matrices]
    num_rows = sum(sizes)
    if order is None or order.equal(torch.arange(num_rows)):
        return join(matrices)
    needed_rows, order_among_needed = order.unique(return_inverse=True)
    if len(needed_rows) < num_rows:
        is_needed = torch.zeros(num_rows, dtype=torch.bool).index_fill_(0, needed_rows, True)
        masks = is_needed.split(sizes)
        matrices = [rows_of(matrix, mask) for matrix, mask in zip(matrices, masks, strict=True)]
    if order.equal(needed_rows):
        return join(matrices)
    return rows_of(join(matrices), order_among_needed)


def _take_biases(weights: Weights, outputs: Mapping[str, int], order: Tensor | None) -> Tensor:
    biases = torch.cat([weights.take(f"{name}.bias", size) for name, size in outputs.items()])
    return biases if order is None else biases[order]


class Linear:
    """One matmul that fuses the modules named in `outputs`, each with that many outputs.

    - `bias` says whether it has a bias. By default it has one if the checkpoint does.
    - `order` lists the outputs that it computes, in that order.
    - `columns` is this rank's shard of the inputs. The results of all ranks are then summed.
    - `quantise` says whether the `quantization` setting applies to it.
    - `stored_as` names the module in which the checkpoint has the modules fused already.
    - `before_gelu` says that a decoder calls it with `gelu`, which comes after the adapters.
    """

    _lora: LoraMatmul | None = None
    _identity: Weight | None = None
    _is_row_parallel = False  # Each rank computes a partial sum, from its shard of the inputs.

    def __init__(
        self,
        weights: Weights,
        outputs: Mapping[str, int],
        *input_shape: int,
        bias: bool | None = None,
        order: Tensor | None = None,
        columns: slice | None = None,
        quantise: bool = True,
        stored_as: str | None = None,
        before_gelu: bool = False,
    ) -> None:
        ops = weights.ops
        if stored_as:
            outputs = {stored_as: sum(outputs.values())}
        matrices = [(weights / name).matrix(size, *input_shape) for name, size in outputs.items()]
        matrix = _join_rows(matrices, order)
        del matrices  # Quantising and packing may need their memory.
        if quantise:
            matrix = weights.maybe_quantise(matrix)

        if bias is None:
            bias = any(f"{name}.bias" in weights for name in outputs)
        biases = _take_biases(weights, outputs, order) if bias else None

        if columns is not None and ops.ranks.size > 1:
            self._is_row_parallel = True
            matrix = columns_of(matrix, columns)
            if ops.ranks.rank != 0:  # The sum over all ranks must have the bias only once.
                biases = None
        packer = ops.tower_packer if weights.is_tower else ops.packer
        self.set_weight(ops, packer.pack(matrix, biases, int8=weights.int8 and quantise))

        if weights.adapters:
            modules = {weights.prefix + name: size for name, size in outputs.items()}
            self._lora = weights.adapters.new_matmul(
                modules, input_shape, order=order, columns=columns, is_tower=weights.is_tower
            )
            if before_gelu:  # The kernels have GELU only as the end of a matmul.
                self._identity = ops.packer.pack(torch.eye(self._weight.outputs))

    @classmethod
    def of(cls, ops: DeviceOps, matrix: Tensor, bias: Tensor | None, int8: bool = False) -> Self:
        """Build a layer from a matrix that the caller has derived from the checkpoint's."""
        linear = cls.__new__(cls)
        linear.set_weight(ops, ops.packer.pack(matrix, bias, int8))
        return linear

    def set_weight(self, ops: DeviceOps, weight: Weight) -> None:
        """Make this packed weight the one that the layer multiplies by."""
        self._ops = ops
        self._kernels = ops.kernels
        self._weight = weight
        self.num_weights = weight.outputs * weight.inputs

    def __call__(self, x: Tensor, add_to: Tensor | None = None, gelu: bool = False) -> Tensor:
        """Return the layer's output plus `add_to`. The result need not be `add_to` itself."""
        kernels = self._kernels
        if self._is_row_parallel and self._ops.ranks.rank:
            add_to = None  # Only rank 0 adds the residual, so that the sum has it once.
        if self._lora and self._lora.is_active:
            y = kernels.linear(x, self._weight, add_to)
            y = self._lora.add_outputs(x, y)
            if gelu:
                assert add_to is None
                y = self._gelu(y)
        else:
            y = kernels.linear(x, self._weight, add_to, gelu)
        return kernels.all_reduce(y) if self._is_row_parallel else y

    def _gelu(self, x: Tensor) -> Tensor:
        """Apply GELU with a kernel in a decoder, whose steps are recorded, and else with torch."""
        if self._identity is None:
            return functional.gelu(x, approximate="tanh")
        return self._kernels.linear(x, self._identity, gelu=True)

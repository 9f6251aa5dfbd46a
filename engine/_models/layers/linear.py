"""A matrix product. How a weight is stored and multiplied is known only here and in `Experts`."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._ops.reference import Ops


class Linear:
    """The modules named in `outputs`, each with that many, fused into one product.

    Without a word on `bias`, it has one if the checkpoint does. `order` permutes the outputs.
    With `stored_as`, the checkpoint has them fused already, in the module of that name.
    """

    def __init__(
        self,
        weights: Weights,
        outputs: Mapping[str, int],
        *inputs: int,
        bias: bool | None = None,
        order: Tensor | None = None,
        quantise: bool = True,
        stored_as: str | None = None,
    ) -> None:
        outputs = {stored_as: sum(outputs.values())} if stored_as else outputs

        def fused(part: str, *shape: int) -> Tensor:
            taken = [weights.take(f"{name}.{part}", size, *shape) for name, size in outputs.items()]
            joined = torch.cat(taken) if len(taken) > 1 else taken[0]
            return joined if order is None else joined[order]

        if bias is None:
            bias = any(f"{name}.bias" in weights for name in outputs)
        matrix, int8 = fused("weight", *inputs).flatten(1), weights.int8 and quantise
        self.pack(weights.ops, matrix, fused("bias") if bias else None, int8)

    @classmethod
    def of(cls, ops: Ops, matrix: Tensor, bias: Tensor | None) -> Self:
        """For a matrix that is derived from the checkpoint's."""
        linear = cls.__new__(cls)
        linear.pack(ops, matrix, bias, int8=False)
        return linear

    def pack(self, ops: Ops, matrix: Tensor, bias: Tensor | None, int8: bool) -> None:
        self._ops, self._weight, self.size = ops, ops.pack(matrix, bias, int8), matrix.numel()

    def __call__(self, x: Tensor, add_to: Tensor | None = None, gelu: bool = False) -> Tensor:
        return self._ops.linear(x, self._weight, add_to, gelu)

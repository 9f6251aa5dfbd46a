"""SwiGLU feed-forward layers: dense, and as routed experts."""

from typing import Protocol

import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._ops.reference import Weight


class FeedForward(Protocol):
    static: bool  # see `Decoder`

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor: ...


class Mlp:
    static = True

    def __init__(self, weights: Weights, width: int, inner: int, activation: str) -> None:
        if activation != "silu":
            raise StartupError(f"model: the activation {activation!r} is not supported")
        self._ops = weights.ops
        self._gate_up = Linear(weights, {"gate_proj": inner, "up_proj": inner}, width)
        self._down = Linear(weights, {"down_proj": width}, inner)

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor:
        return self._down(self._ops.swiglu(self._gate_up(x)), add_to)


class Experts:
    """Each expert sees only its own tokens. Their numbers are read back from the device."""

    def __init__(self, weights: Weights, count: int, width: int, inner: int) -> None:
        def load(name: str, *shape: int) -> list[Weight]:
            matrices = weights.take(name, count, *shape)
            return [weights.ops.pack(matrix.T, int8=weights.int8) for matrix in matrices]

        self._ops = weights.ops
        self._gate_up = load("gate_up_proj", width, 2 * inner)
        self._down = load("down_proj", inner, width)

    def __call__(self, x: Tensor, chosen: Tensor, scales: Tensor, add_to: Tensor) -> Tensor:
        """`chosen` is [rows, experts for each], and `scales` weighs the input of each of those."""
        order = chosen.flatten().argsort()
        rows = order // chosen.shape[1]
        sizes = torch.bincount(chosen.flatten(), minlength=len(self._down)).tolist()
        shares = (x[rows] * scales.flatten()[order, None]).split(sizes)
        outputs = [self._expert(index, share) for index, share in enumerate(shares) if len(share)]
        return add_to.index_add_(0, rows, torch.cat(outputs))

    def _expert(self, index: int, x: Tensor) -> Tensor:
        ops = self._ops
        return ops.linear(ops.swiglu(ops.linear(x, self._gate_up[index])), self._down[index])

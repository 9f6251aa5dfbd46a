"""Gated feed-forward layers: dense, and as routed experts."""

from typing import Protocol

import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._ops.operands import ExpertWeights


class FeedForward(Protocol):
    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor: ...


def _is_gelu(activation: str) -> bool:
    if activation not in ("silu", "gelu_pytorch_tanh"):
        raise StartupError(f"model: the activation {activation!r} is not supported")
    return activation != "silu"


class Mlp:
    def __init__(
        self, weights: Weights, width: int, inner: int, activation: str, fused: bool = False
    ) -> None:
        self._ops, self._gelu = weights.ops, _is_gelu(activation)
        parts, name = {"gate_proj": inner, "up_proj": inner}, "gate_up_proj" if fused else None
        self._gate_up = Linear(weights, parts, width, stored_as=name)
        self._down = Linear(weights, {"down_proj": width}, inner)

    def __call__(
        self, x: Tensor, add_to: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        """The sigmoid of `gate`, [rows, 1], weighs each row."""
        inner = self._ops.swiglu(self._gate_up(x), self._gelu)
        return self._down(inner if gate is None else self._ops.multiply(inner, gate, True), add_to)


class Experts:
    """`count` MLPs, of which a token takes the `top`. See `ExpertWeights` for the options.

    A checkpoint has a module for each, or all in two tensors. Their shapes say whether those are
    transposed, and where a square one cannot, its partner does.
    """

    def __init__(
        self,
        weights: Weights,
        count: int,
        top: int,
        width: int,
        inner: int,
        activation: str,
        weighs_inputs: bool = False,
        scales: Tensor | None = None,
    ) -> None:
        def stacked(names: list[str], *shape: int) -> Tensor:
            each = [weights.take(f"{n}.{x}.weight", *shape) for n in range(count) for x in names]
            return torch.cat(each).view(count, -1, shape[1])

        if "gate_up_proj" not in weights:
            gate_up = stacked(["gate_proj", "up_proj"], inner, width)
            down = stacked(["down_proj"], width, inner)
        elif (weights.shape("gate_up_proj")[1], weights.shape("down_proj")[1]) == (width, inner):
            gate_up = weights.take("gate_up_proj", count, width, 2 * inner).mT
            down = weights.take("down_proj", count, inner, width).mT
        else:
            gate_up = weights.take("gate_up_proj", count, 2 * inner, width)
            down = weights.take("down_proj", count, width, inner)
        self._ops = weights.ops
        gates, downs = (weights.ops.pack(each, int8=weights.int8) for each in (gate_up, down))
        self._weights = ExpertWeights(
            gates, downs, top, _is_gelu(activation), weighs_inputs, scales
        )

    def __call__(self, x: Tensor, scores: Tensor, add_to: Tensor | None = None) -> Tensor:
        """`scores` are the router's, [rows, count]."""
        return self._ops.experts(x, scores, self._weights, add_to)

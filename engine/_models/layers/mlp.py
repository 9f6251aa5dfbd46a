"""Gated feed-forward layers: dense, and as routed experts."""

from typing import Protocol

from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear, positions
from engine._models.quantised import read_packed, scaled
from engine._ops.operands import ExpertWeights
from engine._ops.quantised_matrix import Matrix, columns_of, join, rows_of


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
        self._kernels = weights.ops.kernels
        self._gelu = _is_gelu(activation)
        parts, name = {"gate_proj": inner, "up_proj": inner}, "gate_up_proj" if fused else None
        own = weights.ops.ranks.shard(inner)
        order = positions((inner, own), (inner, own))
        self._gate_up = Linear(weights, parts, width, order=order, stored_as=name)
        self._down = Linear(weights, {"down_proj": width}, inner, columns=own)

    def __call__(
        self, x: Tensor, add_to: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        """The sigmoid of `gate`, [rows, 1], weighs each row."""
        inner = self._kernels.swiglu(self._gate_up(x), self._gelu)
        return self._down(
            inner if gate is None else self._kernels.multiply(inner, gate, True), add_to
        )


class Experts:
    """`count` MLPs, of which a token takes the `top`. See `ExpertWeights` for the options.

    A checkpoint has a module for each, or all in two tensors. Their shapes say whether those are
    transposed, and where a square one cannot, its partner does. A rank has a part of each.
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
        ops = weights.ops
        self._kernels = ops.kernels
        self._ranks = ops.ranks
        own, scheme = ops.ranks.shard(inner), weights.checkpoint.scheme
        fused, packed = "gate_up_proj" in weights, "gate_up_proj_packed" in weights
        shapes = [weights.shape(name)[1] for name in ("gate_up_proj", "down_proj") if fused]
        transposed = shapes == [width, inner]

        def whole(name: str, *shape: int) -> Matrix:
            if packed and scheme:
                return read_packed(weights, scheme, name, ops.device, count, *shape)
            tensor = weights.take(name, count, *shape[:: -1 if transposed else 1])
            given = (name, tensor.mT if transposed else tensor, ops.device, transposed)
            return scaled(weights, scheme, *given)

        def gate_up(expert: Weights) -> Matrix:
            halves = ((expert / name).matrix(inner, width) for name in ("gate_proj", "up_proj"))
            return weights.maybe_quantise(join([rows_of(each, own) for each in halves]))

        def down(matrix: Matrix) -> Matrix:
            return columns_of(weights.maybe_quantise(matrix), own)

        if fused or packed:
            gates = whole("gate_up_proj", 2 * inner, width)
            if ops.ranks.size > 1:
                gates = rows_of(gates, positions((inner, own), (inner, own)))
            first = ops.packer.pack(weights.maybe_quantise(gates), int8=weights.int8)
            downs = down(whole("down_proj", width, inner))
        else:
            experts = [weights / str(n) for n in range(count)]
            first = ops.packer.pack(join([*map(gate_up, experts)], experts=True), int8=weights.int8)
            downs = join(
                [down((e / "down_proj").matrix(width, inner)) for e in experts], experts=True
            )
        second = ops.packer.pack(downs, int8=weights.int8)
        self._weights = ExpertWeights(
            first, second, top, _is_gelu(activation), weighs_inputs, scales
        )

    def __call__(self, x: Tensor, scores: Tensor, add_to: Tensor | None = None) -> Tensor:
        """`scores` are the router's, [rows, count]. It may give another tensor than `add_to`."""
        y = self._kernels.experts(x, scores, self._weights, None if self._ranks.rank else add_to)
        return self._kernels.all_reduce(y) if self._ranks.size > 1 else y

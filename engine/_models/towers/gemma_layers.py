"""The layers that Gemma 4's vision and audio towers share. The scheduler thread runs them."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.towers.slices import SlicedLinear


def _take_bounds(weights: Weights, side: str) -> tuple[float, float]:
    lower = float(weights.take(f"{side}_min"))
    upper = float(weights.take(f"{side}_max"))
    return lower, upper


class ClippedLinear:
    """A linear layer that clamps its input and its output, if the config says so.

    E2B and E4B were trained with such bounds on each matmul.
    """

    def __init__(
        self,
        weights: Weights,
        config: Any,
        num_inputs: int,
        num_outputs: int,
        order: Tensor | None = None,
    ) -> None:
        linear = Linear(weights, {"linear": num_outputs}, num_inputs, bias=False, order=order)
        self._linear = SlicedLinear(linear)
        self._input_bounds: tuple[float, float] | None = None
        self._output_bounds: tuple[float, float] | None = None
        if config.use_clipped_linears:
            self._input_bounds = _take_bounds(weights, "input")
            self._output_bounds = _take_bounds(weights, "output")

    def __call__(self, x: Tensor) -> Tensor:
        if self._input_bounds:
            x = x.clamp(*self._input_bounds)
        y: Tensor = self._linear(x)
        if self._output_bounds:
            y.clamp_(*self._output_bounds)
        return y


class Projector:
    """Turns a tower's output into embeddings, with a weightless RMSNorm and a linear layer."""

    def __init__(self, weights: Weights, num_inputs: int, num_outputs: int, eps: float) -> None:
        linear = Linear(weights, {"embedding_projection": num_outputs}, num_inputs, bias=False)
        self._linear = SlicedLinear(linear)
        self._eps = eps
        self._dtype = weights.ops.dtype

    def __call__(self, x: Tensor) -> Tensor:
        normed = functional.rms_norm(x.float(), x.shape[1:], eps=self._eps)
        embeddings: Tensor = self._linear(normed.to(self._dtype))
        return embeddings

"""What Gemma 4's image and audio towers share."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.towers.slices import SlicedLinear


class ClippedLinear:
    """E2B and E4B were trained with bounds on what enters and leaves each matmul."""

    def __init__(
        self, weights: Weights, config: Any, inputs: int, outputs: int, order: Tensor | None = None
    ) -> None:
        linear = Linear(weights, {"linear": outputs}, inputs, bias=False, order=order)
        self._linear = SlicedLinear(linear)
        self._bounds = [
            (float(weights.take(f"{side}_min")), float(weights.take(f"{side}_max")))
            for side in (("input", "output") if config.use_clipped_linears else ())
        ]

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = self._linear(x.clamp(*self._bounds[0]) if self._bounds else x)
        return y.clamp_(*self._bounds[1]) if self._bounds else y


class Projector:
    """From a tower's output to embeddings."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, eps: float) -> None:
        linear = Linear(weights, {"embedding_projection": outputs}, inputs, bias=False)
        self._linear, self._eps, self._dtype = SlicedLinear(linear), eps, weights.ops.dtype

    def __call__(self, x: Tensor) -> Tensor:
        normed = functional.rms_norm(x.float(), x.shape[1:], eps=self._eps)
        embeddings: Tensor = self._linear(normed.to(self._dtype))
        return embeddings

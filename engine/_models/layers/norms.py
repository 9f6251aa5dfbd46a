"""RMSNorm and LayerNorm."""

from torch import Tensor

from engine._models.checkpoint import Weights


class RmsNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self._ops, self._eps, self._weight = weights.ops, eps, weights.place("weight", width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.rms_norm(x, self._weight, self._eps)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self._ops, self._eps = weights.ops, eps
        self._weight, self._bias = weights.place("weight", width), weights.place("bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.layer_norm(x, self._weight, self._bias, self._eps)

"""RMSNorm and LayerNorm."""

from torch import Tensor

from engine._models.checkpoint import Weights


class RmsNorm:
    """With `around_zero`, the checkpoint stores the weight less 1."""

    def __init__(self, weights: Weights, width: int, eps: float, around_zero: bool = False) -> None:
        self._kernels = weights.ops.kernels
        self._eps = eps
        self._weight = weights.place("weight", width, full_precision=around_zero).add_(around_zero)

    def __call__(self, x: Tensor, add_to: Tensor | None = None, scale: float = 1) -> Tensor:
        """With `add_to`, that becomes `scale` times the sum."""
        return self._kernels.rms_norm(x, self._weight, self._eps, add_to, scale)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self._kernels = weights.ops.kernels
        self._eps = eps
        self._weight, self._bias = weights.place("weight", width), weights.place("bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._weight, self._bias, self._eps)

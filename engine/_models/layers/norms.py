"""RMSNorm and LayerNorm. The scheduler thread runs them, as does each other rank."""

from torch import Tensor

from engine._models.checkpoint import Weights


class RmsNorm:
    """An RMSNorm with a learnt weight. With `around_zero`, the checkpoint stores that less 1."""

    def __init__(self, weights: Weights, width: int, eps: float, around_zero: bool = False) -> None:
        self._kernels = weights.ops.kernels
        self._eps = eps
        self._weight = weights.place("weight", width, full_precision=around_zero)
        if around_zero:
            self._weight.add_(1)

    def __call__(self, x: Tensor, add_to: Tensor | None = None, scale: float = 1) -> Tensor:
        """Return the normalised rows. With `add_to`, that becomes `scale * (add_to + rows)`."""
        return self._kernels.rms_norm(x, self._weight, self._eps, add_to, scale)


class LayerNorm:
    """A LayerNorm with a learnt weight and bias."""

    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self._kernels = weights.ops.kernels
        self._eps = eps
        self._weight = weights.place("weight", width)
        self._bias = weights.place("bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._weight, self._bias, self._eps)

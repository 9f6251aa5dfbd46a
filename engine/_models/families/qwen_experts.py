"""The feed-forward layer of Qwen's models: routed experts where the config has them."""

from typing import Any

from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import Experts, FeedForward, Mlp


class _Mixture:
    def __init__(self, weights: Weights, config: Any) -> None:
        if not getattr(config, "norm_topk_prob", True):
            raise StartupError("model: experts without norm_topk_prob are not supported")
        width, count, activation = config.hidden_size, config.num_experts, config.hidden_act
        self._router = Linear(weights, {"gate": count}, width, bias=False, quantise=False)
        shape = (count, config.num_experts_per_tok, width, config.moe_intermediate_size)
        self._experts, self._shared = Experts(weights / "experts", *shape, activation), None
        if inner := getattr(config, "shared_expert_intermediate_size", 0):
            self._shared = Mlp(weights / "shared_expert", width, inner, activation)
            self._gate = Linear(weights, {"shared_expert_gate": 1}, width, quantise=False)

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor:
        if self._shared:
            add_to = self._shared(x, add_to, self._gate(x))
        return self._experts(x, self._router(x), add_to)


def load_mlp(weights: Weights, config: Any, index: int) -> FeedForward:
    """For the layer of that index."""
    dense = index in (getattr(config, "mlp_only_layers", None) or ())
    dense |= (index + 1) % getattr(config, "decoder_sparse_step", 1) > 0
    if getattr(config, "num_experts", 0) and not dense:
        return _Mixture(weights, config)
    return Mlp(weights, config.hidden_size, config.intermediate_size, config.hidden_act)

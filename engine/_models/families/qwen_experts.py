"""The feed-forward layer of Qwen's models, which has routed experts where the config says so."""

from typing import Any

from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import Experts, Mlp


class _Moe:
    """Routed experts, and in some models a shared expert behind a gate."""

    def __init__(self, weights: Weights, config: Any) -> None:
        if not getattr(config, "norm_topk_prob", True):
            raise StartupError("model: experts without norm_topk_prob are not supported")
        width = config.hidden_size
        num_experts = config.num_experts
        self._router = Linear(weights, {"gate": num_experts}, width, bias=False, quantise=False)
        self._experts = Experts(
            weights / "experts",
            num_experts,
            config.num_experts_per_tok,
            width,
            config.moe_intermediate_size,
            config.hidden_act,
        )
        self._shared = None
        shared_width = getattr(config, "shared_expert_intermediate_size", 0)
        if shared_width:
            self._shared = Mlp(weights / "shared_expert", width, shared_width, config.hidden_act)
            self._shared_gate = Linear(weights, {"shared_expert_gate": 1}, width, quantise=False)

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        if self._shared:
            add_to = self._shared(x, add_to, self._shared_gate(x))
        return self._experts(x, self._router(x), add_to)


def _has_experts(config: Any, layer_index: int) -> bool:
    if not getattr(config, "num_experts", 0):
        return False
    if layer_index in (getattr(config, "mlp_only_layers", None) or ()):
        return False
    return (layer_index + 1) % getattr(config, "decoder_sparse_step", 1) == 0


def load_mlp(weights: Weights, config: Any, layer_index: int) -> Mlp | _Moe:
    """Load the experts or the dense MLP of the layer with that index."""
    if _has_experts(config, layer_index):
        return _Moe(weights, config)
    return Mlp(weights, config.hidden_size, config.intermediate_size, config.hidden_act)

"""The text model of DeepSeek-OCR, DeepSeek-OCR-2 and Unlimited-OCR.

It has Llama's attention, and routed experts beside shared ones in all but its first layers. The
general family supplies the processor and the vision encoder. The scheduler thread loads and runs
it, as does each other rank.
"""

from typing import Any

import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer
from engine._models.families.llama import FULL, check_layer_types
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import Experts, FeedForward, Mlp
from engine._models.layers.reference_window import ReferenceWindowAttention, ReferenceWindowType
from engine._models.layers.rope import load_rope

_REFERENCE_WINDOW = "reference_sliding_attention"


class _Moe:
    """Routed experts, whose weights are not normalised to a sum of 1, and ungated shared ones."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        inner_width = config.moe_intermediate_size
        num_experts = config.n_routed_experts
        scales = torch.full([num_experts], float(config.routed_scaling_factor))
        self._router = Linear(weights, {"gate": num_experts}, width, bias=False, quantise=False)
        self._experts = Experts(
            weights / "experts",
            num_experts,
            config.num_experts_per_tok,
            width,
            inner_width,
            config.hidden_act,
            scales=weights.ops.place(scales, full_precision=True),
            softmax_over_all=True,
        )
        shared_width = inner_width * config.n_shared_experts
        self._shared = Mlp(weights / "shared_experts", width, shared_width, config.hidden_act)

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor:
        return self._experts(x, self._router(x), self._shared(x, add_to))


def _load_attention_type(weights: Weights, config: Any) -> AttentionType:
    """Return the type of attention that all the layers have."""
    check_layer_types(config, _REFERENCE_WINDOW)
    layer_types = set(getattr(config, "layer_types", None) or [FULL])
    if len(layer_types) > 1:
        raise StartupError(f"model: layers of {_REFERENCE_WINDOW} and of {FULL} cannot be mixed")
    rope = load_rope(config, head_dim(config), weights.ops.device)
    if layer_types == {FULL}:
        return AttentionType(rope)
    return ReferenceWindowType(rope, reference_window=config.sliding_window)


def _load_layer(
    weights: Weights, config: Any, attention_type: AttentionType, mlp_type: str
) -> DecoderLayer:
    attention: Attention
    if isinstance(attention_type, ReferenceWindowType):
        attention = ReferenceWindowAttention(weights / "self_attn", config, attention_type)
    else:
        attention = Attention(weights / "self_attn", config, attention_type)
    mlp: FeedForward
    if mlp_type == "sparse":
        mlp = _Moe(weights / "mlp", config)
    else:
        mlp = Mlp(weights / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
    return DecoderLayer(weights, config, attention, mlp)


def load_deepseek_ocr(weights: Weights, config: Any) -> Decoder:
    """Load the decoder, whose router must be free to choose any experts (`greedy`)."""
    text_config = config.get_text_config()
    attention_type = _load_attention_type(weights, text_config)
    mlp_types = text_config.mlp_layer_types
    layers = (
        _load_layer(weights / f"layers.{index}", text_config, attention_type, mlp_types[index])
        for index in range(text_config.num_hidden_layers)
    )
    return Decoder(weights, config, layers)

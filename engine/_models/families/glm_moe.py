"""The text model of GLM-4.5V and GLM-4.6V, whose experts are chosen by a sigmoid router.

The general family runs their vision encoder. The scheduler thread runs these layers, as does each
other rank.
"""

from typing import Any

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer
from engine._models.families.deepseek_experts import DeepseekMoe
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.mlp import FeedForward, Mlp
from engine._models.layers.rope import load_rope, sectioned_mrope_axes
from engine._ops.operands import SigmoidRouter

_MROPE_SECTIONS = (8, 12, 12)  # These apply if the config has none.


def _load_router(weights: Weights, config: Any) -> SigmoidRouter:
    num_experts = config.n_routed_experts
    group_size, remainder = divmod(num_experts, config.n_group)
    is_valid = (
        remainder == 0
        and group_size >= 2
        and config.topk_group <= config.n_group
        and config.num_experts_per_tok <= config.topk_group * group_size
    )
    if not is_valid:
        raise StartupError(
            f"model: a token cannot take {config.num_experts_per_tok} of {num_experts} experts "
            f"from {config.topk_group} of {config.n_group} equal groups of two or more"
        )
    return SigmoidRouter(
        weight=weights.ops.packer.pack(weights.take("weight", num_experts, config.hidden_size)),
        bias=weights.place("e_score_correction_bias", num_experts, full_precision=True),
        top=config.num_experts_per_tok,
        groups=config.n_group,
        top_groups=config.topk_group,
    )


def _load_moe(weights: Weights, config: Any) -> DeepseekMoe:
    kernels = weights.ops.kernels
    router = _load_router(weights / "gate", config)
    return DeepseekMoe(weights, config, lambda x: kernels.route(x, router))


def _load_layer(
    weights: Weights, config: Any, attention_type: AttentionType, is_dense: bool
) -> DecoderLayer:
    attention = Attention(weights / "self_attn", config, attention_type)
    mlp: FeedForward
    if is_dense:
        mlp = Mlp(weights / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
    else:
        mlp = _load_moe(weights / "mlp", config)
    return DecoderLayer(weights, config, attention, mlp)


def _skip_mtp_layers(weights: Weights, num_layers: int) -> None:
    """Leave out the multi-token prediction layers, which are numbered after the model's own."""
    index = num_layers
    while f"layers.{index}.enorm.weight" in weights:
        weights.skip(f"layers.{index}")
        index += 1


def load_glm_moe(weights: Weights, config: Any) -> Decoder:
    """Load the decoder of a model whose text model is a `glm4v_moe_text` with `norm_topk_prob`."""
    text_config = config.get_text_config()
    assert text_config.norm_topk_prob
    _skip_mtp_layers(weights, text_config.num_hidden_layers)

    rope_parameters = text_config.rope_parameters
    rotary_dim = int(head_dim(text_config) * rope_parameters.get("partial_rotary_factor", 1))
    axes = sectioned_mrope_axes(rope_parameters.get("mrope_section", _MROPE_SECTIONS))
    attention_type = AttentionType(load_rope(text_config, rotary_dim, weights.ops.device, axes))
    layers = (
        _load_layer(
            weights / f"layers.{index}",
            text_config,
            attention_type,
            is_dense=index < text_config.first_k_dense_replace,
        )
        for index in range(text_config.num_hidden_layers)
    )
    return Decoder(weights, config, layers)

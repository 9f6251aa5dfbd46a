"""Qwen3.5, 3.6 and 3.8, which have Qwen3-VL's tower and a decoder of mostly recurrent layers."""

import logging
from typing import Any

from msgspec.structs import replace

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer, Mixer
from engine._models.families.family import text_only_spec
from engine._models.families.llama import FULL, check_layer_types
from engine._models.families.qwen_experts import load_mlp
from engine._models.families.qwen_vl import qwen_vl_spec
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.draft_head import DraftHead
from engine._models.layers.recurrent import Recurrent
from engine._models.layers.rope import interleaved_mrope_axes, load_rope
from engine._ops.operands import HeadNorm

LINEAR = "linear_attention"


def load_attention_type(weights: Weights, config: Any) -> AttentionType:
    """Return the type of the attention layers, which rotate a part of each head by M-RoPE."""
    parameters = config.rope_parameters
    rotary_dim = int(head_dim(config) * parameters.get("partial_rotary_factor", 1))
    axes = interleaved_mrope_axes(parameters.get("mrope_section", [11, 11, 10]), rotary_dim // 2)
    return AttentionType(load_rope(config, rotary_dim, weights.ops.device, axes))


def load_head_norm(weights: Weights, name: str, dim: int, eps: float) -> HeadNorm:
    """Load the norms `q_<name>` and `k_<name>`. Like the model's others, they are stored less 1."""
    query_weight = weights.place(f"q_{name}.weight", dim, full_precision=True) + 1
    key_weight = weights.place(f"k_{name}.weight", dim, full_precision=True) + 1
    return HeadNorm(query_weight, key_weight, eps)


def _load_attention(weights: Weights, config: Any, attention_type: AttentionType) -> Attention:
    qk_norm = load_head_norm(weights, "norm", head_dim(config), config.rms_norm_eps)
    return Attention(weights, config, attention_type, qk_norm, gated=True)


def load_qwen3_5(weights: Weights, config: Any) -> Decoder:
    """Load the decoder, and its MTP head if the checkpoint has one and the engine speculates."""
    text_config = config.get_text_config()
    check_layer_types(text_config, LINEAR)
    attention_type = load_attention_type(weights, text_config)

    def load_layer(parent: Weights, index: int, layer_type: str) -> DecoderLayer:
        layer_weights = parent / f"layers.{index}"
        mixer: Mixer
        if layer_type == LINEAR:
            mixer = Recurrent(layer_weights / "linear_attn", text_config)
        else:
            mixer = _load_attention(layer_weights / "self_attn", text_config, attention_type)
        mlp = load_mlp(layer_weights / "mlp", text_config, index)
        return DecoderLayer(layer_weights, text_config, mixer, mlp, around_zero=True)

    drafting = None
    mtp_weights = replace(weights / "mtp", adapters=None)
    if weights.drafts and "norm.weight" in mtp_weights:
        try:
            draft_head = DraftHead(mtp_weights, text_config, around_zero=True)
            drafting = (draft_head, load_layer(mtp_weights, 0, FULL))
        except StartupError as error:  # No reply depends on the head, so the start goes on.
            logging.getLogger("foveal").warning("The MTP head is not used. %s", error)
    weights.skip("mtp")

    layers = (
        load_layer(weights, index, text_config.layer_types[index])
        for index in range(text_config.num_hidden_layers)
    )
    return Decoder(weights, config, layers, around_zero=True, drafting=drafting)


QWEN3_5 = qwen_vl_spec(load_qwen3_5)
QWEN3_5_TEXT = text_only_spec(load_qwen3_5)

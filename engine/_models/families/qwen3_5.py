"""Qwen3.5, 3.6 and 3.8: Qwen3-VL's tower, and a decoder most of whose layers are recurrent."""

import logging
from typing import Any

from msgspec.structs import replace

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer, Mixer
from engine._models.families.family import Family
from engine._models.families.llama import check_layer_types
from engine._models.families.qwen_experts import load_mlp
from engine._models.families.qwen_vl import QwenVl
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.draft_head import DraftHead
from engine._models.layers.recurrent import Recurrent
from engine._models.layers.rope import axes_in_turn, load_rope
from engine._ops.operands import HeadNorm


def load_qwen3_5(weights: Weights, config: Any) -> Decoder:
    text = config.get_text_config()
    check_layer_types(text, "linear_attention")
    dim, rope = head_dim(text), text.rope_parameters
    turned = int(dim * rope.get("partial_rotary_factor", 1))
    axes = axes_in_turn(rope.get("mrope_section", [11, 11, 10]), turned // 2)
    kind = AttentionType(load_rope(text, turned, weights.ops.device, axes))

    def mixer(own: Weights, layer_type: str) -> Mixer:
        if layer_type == "linear_attention":
            return Recurrent(own / "linear_attn", text)
        query, key = (
            own.place(f"self_attn.{s}_norm.weight", dim, full_precision=True) + 1 for s in "qk"
        )
        norm = HeadNorm(query, key, text.rms_norm_eps)
        return Attention(own / "self_attn", text, kind, norm, gated=True)

    def layer(parent: Weights, index: int, layer_type: str) -> DecoderLayer:
        own = parent / f"layers.{index}"
        parts = (mixer(own, layer_type), load_mlp(own / "mlp", text, index))
        return DecoderLayer(own, text, *parts, around_zero=True)

    drafting, mtp = None, replace(weights / "mtp", adapters=None)
    if weights.drafts and "norm.weight" in mtp:
        try:
            drafting = DraftHead(mtp, text, around_zero=True), layer(mtp, 0, "full_attention")
        except StartupError as error:  # no reply depends on it
            logging.getLogger("foveal").warning("The MTP head is not used. %s", error)
    weights.skip("mtp")
    layers = (layer(weights, n, text.layer_types[n]) for n in range(text.num_hidden_layers))
    return Decoder(weights, config, layers, around_zero=True, drafting=drafting)


class Qwen35(QwenVl):
    def load_decoder(self, weights: Weights) -> Decoder:
        return load_qwen3_5(weights, self.config)


class Qwen35Text(Family):
    def load_decoder(self, weights: Weights) -> Decoder:
        return load_qwen3_5(weights, self.config)

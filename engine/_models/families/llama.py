"""Llama's decoder, which Qwen 2 and 3 and most families of vision models share."""

from collections.abc import Sequence
from typing import Any

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer
from engine._models.families.qwen_experts import load_mlp
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.rope import load_rope
from engine._ops.operands import HeadNorm


def check_layer_types(config: Any, *supported: str) -> None:
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", *supported}:
        what = "sliding-window attention" if "sliding_attention" in other else min(other)
        raise StartupError(f"model: {what} is not supported in this family")


def load_llama(weights: Weights, config: Any, qk_norm: bool, axes: Sequence[int] = ()) -> Decoder:
    text = config.get_text_config()
    check_layer_types(text)
    dim = head_dim(text)
    kind = AttentionType(load_rope(text, dim, weights.ops.device, axes))

    def layer(index: int) -> DecoderLayer:
        own, norm = weights / f"layers.{index}", None
        if qk_norm:
            query, key = (own.place(f"self_attn.{side}_norm.weight", dim) for side in "qk")
            norm = HeadNorm(query, key, text.rms_norm_eps)
        attention = Attention(own / "self_attn", text, kind, norm)
        return DecoderLayer(own, text, attention, load_mlp(own / "mlp", text, index))

    return Decoder(weights, config, map(layer, range(text.num_hidden_layers)))

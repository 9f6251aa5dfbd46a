"""The text model of HunyuanOCR, which has XD-RoPE, and normalises its heads after rotating them.

The general family runs its vision encoder. The scheduler thread runs these layers, as does each
other rank.
"""

from typing import Any

from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.mlp import Mlp
from engine._models.layers.xd_rope import load_xd_attention_type
from engine._ops.operands import HeadNorm


def _load_layer(weights: Weights, config: Any, attention_type: AttentionType) -> DecoderLayer:
    attention_weights = weights / "self_attn"
    norm = HeadNorm(
        query=attention_weights.place("query_layernorm.weight", head_dim(config)),
        key=attention_weights.place("key_layernorm.weight", head_dim(config)),
        eps=config.rms_norm_eps,
        after_rope=True,
    )
    attention = Attention(attention_weights, config, attention_type, norm)
    mlp = Mlp(weights / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
    return DecoderLayer(weights, config, attention, mlp)


def load_hunyuan(weights: Weights, config: Any) -> Decoder:
    """Load the decoder of a model whose text model is a `hunyuan_vl_text`."""
    text_config = config.get_text_config()
    attention_type = load_xd_attention_type(text_config, weights.ops.device)
    layers = (
        _load_layer(weights / f"layers.{index}", text_config, attention_type)
        for index in range(text_config.num_hidden_layers)
    )
    return Decoder(weights, config, layers)

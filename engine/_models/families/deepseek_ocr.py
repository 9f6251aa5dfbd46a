"""The text model of DeepSeek-OCR, DeepSeek-OCR-2 and Unlimited-OCR.

It has Llama's attention, and routed experts beside shared ones in all but its first layers. The
general family supplies the processor and the vision encoder. The scheduler thread loads and runs
it, as does each other rank.
"""

from typing import Any

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer
from engine._models.families.deepseek_experts import DeepseekMoe
from engine._models.families.llama import FULL, check_layer_types
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import FeedForward, Mlp
from engine._models.layers.reference_window import ReferenceWindowAttention, ReferenceWindowType
from engine._models.layers.rope import load_rope

_REFERENCE_WINDOW = "reference_sliding_attention"


def _load_moe(weights: Weights, config: Any) -> DeepseekMoe:
    """Load the experts. The weights of those that a token takes are not normalised to sum to 1."""
    outputs = {"gate": config.n_routed_experts}
    router = Linear(weights, outputs, config.hidden_size, bias=False, quantise=False)
    return DeepseekMoe(weights, config, router, softmax_over_all=True)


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
        mlp = _load_moe(weights / "mlp", config)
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

"""LFM2's decoder, in which most layers have a gated short convolution in place of attention."""

import math
from typing import Any

from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, Mixer
from engine._models.families.family import text_only_spec
from engine._models.families.llama import check_layer_types
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.mlp import Mlp
from engine._models.layers.norms import RmsNorm
from engine._models.layers.rope import load_rope
from engine._models.layers.short_convolution import ShortConvolution
from engine._ops.operands import Batch, HeadNorm

CONVOLUTION = "conv"
_MLP_NAMES = ("w1", "w3", "w2")  # These are the gate, up and down projections.


def _mlp_width(config: Any) -> int:
    """Return the MLP's inner width, which the config may state as that of an MLP without a gate."""
    width: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return width
    width = 2 * width // 3
    if config.block_ffn_dim_multiplier is None:
        return width
    width = int(config.block_ffn_dim_multiplier * width)
    multiple: int = config.block_multiple_of
    return math.ceil(width / multiple) * multiple


class LfmLayer:
    """A pre-norm layer, in which a mixer and then an MLP each add to the residual stream."""

    def __init__(self, weights: Weights, config: Any, mixer: Mixer, mlp_width: int) -> None:
        width = config.hidden_size
        self.mixer = mixer
        self._mlp = Mlp(weights / "feed_forward", width, mlp_width, "silu", names=_MLP_NAMES)
        self._mixer_norm = RmsNorm(weights / "operator_norm", width, config.norm_eps)
        self._mlp_norm = RmsNorm(weights / "ffn_norm", width, config.norm_eps)

    def __call__(self, x: Tensor, batch: Batch, cache: Any, *layer_input: Tensor) -> Tensor:
        x = self.mixer(self._mixer_norm(x), batch, cache, add_to=x)
        return self._mlp(self._mlp_norm(x), add_to=x)


class LfmDecoder(Decoder):
    """A decoder whose last norm is named for the embeddings."""

    def _load_norm(self, weights: Weights, text_config: Any, around_zero: bool) -> RmsNorm:
        return RmsNorm(weights / "embedding_norm", self.width, text_config.norm_eps)


def _load_attention(weights: Weights, config: Any, attention_type: AttentionType) -> Attention:
    query_weight = weights.place("q_layernorm.weight", head_dim(config))
    key_weight = weights.place("k_layernorm.weight", head_dim(config))
    qk_norm = HeadNorm(query_weight, key_weight, config.norm_eps)
    return Attention(weights, config, attention_type, qk_norm, output_name="out_proj")


def load_lfm2(weights: Weights, config: Any) -> Decoder:
    """Load the decoder of a model whose text model has the type `lfm2`."""
    text_config = config.get_text_config()
    check_layer_types(text_config, CONVOLUTION)
    rope = load_rope(text_config, head_dim(text_config), weights.ops.device)
    attention_type = AttentionType(rope)

    def load_layer(index: int) -> LfmLayer:
        layer_weights = weights / f"layers.{index}"
        mixer: Mixer
        if text_config.layer_types[index] == CONVOLUTION:
            mixer = ShortConvolution(layer_weights / "conv", text_config)
        else:
            mixer = _load_attention(layer_weights / "self_attn", text_config, attention_type)
        return LfmLayer(layer_weights, text_config, mixer, _mlp_width(text_config))

    return LfmDecoder(weights, config, map(load_layer, range(text_config.num_hidden_layers)))


LFM2 = text_only_spec(load_lfm2)

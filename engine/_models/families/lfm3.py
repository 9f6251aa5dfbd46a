"""LFM3's decoder, which adds sliding windows, attention gates and more norms to LFM2's."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, Mixer
from engine._models.families.family import text_only_spec
from engine._models.families.lfm2 import CONVOLUTION, LfmDecoder, LfmLayer
from engine._models.families.llama import SLIDING, check_layer_types
from engine._models.layers.attention import Attention, AttentionType
from engine._models.layers.linear import Linear
from engine._models.layers.norms import RmsNorm
from engine._models.layers.recurrent import even_shard
from engine._models.layers.rope import load_rope
from engine._models.layers.short_convolution import ShortConvolution
from engine._ops.operands import Batch, HeadNorm, LayerCache


class _HeadGatedAttention(Attention):
    """An attention layer that multiplies each head's output by the sigmoid of one gate."""

    def __init__(
        self, weights: Weights, config: Any, attention_type: AttentionType, norm: HeadNorm
    ) -> None:
        super().__init__(weights, config, attention_type, norm)
        num_heads = config.num_attention_heads
        # The kernels take a gate for each output, so a head's row of the matrix is repeated.
        heads = torch.arange(num_heads)[even_shard(weights.ops.ranks, num_heads)]
        rows = heads.repeat_interleave(config.head_dim)
        # The files have the second name, which `transformers` changes as it reads them.
        name = "g_proj" if "g_proj.weight" in weights else "gate_proj"
        self._gates = Linear(
            weights, {name: num_heads}, config.hidden_size, order=rows, quantise=False
        )

    def __call__(
        self, x: Tensor, batch: Batch, cache: LayerCache, add_to: Tensor | None = None
    ) -> Tensor:
        attended = self._kernels.attention(self._qkv(x), cache, batch, self._head_norm)
        gated = self._kernels.multiply(attended, self._gates(x), sigmoid=True)
        return self._output(gated, add_to)


class _SandwichLayer(LfmLayer):
    """A layer that also normalises the outputs of its mixer and its MLP."""

    def __init__(self, weights: Weights, config: Any, mixer: Mixer, mlp_width: int) -> None:
        super().__init__(weights, config, mixer, mlp_width)
        width = config.hidden_size
        self._after_mixer = RmsNorm(weights / "post_operator_norm", width, config.norm_eps)
        self._after_mlp = RmsNorm(weights / "post_ffn_norm", width, config.norm_eps)

    def __call__(self, x: Tensor, batch: Batch, cache: Any, *layer_input: Tensor) -> Tensor:
        mixed = self.mixer(self._mixer_norm(x), batch, cache)
        x = self._after_mixer(mixed, add_to=x)
        return self._after_mlp(self._mlp(self._mlp_norm(x)), add_to=x)


def _load_attention(weights: Weights, config: Any, attention_type: AttentionType) -> Attention:
    query_weight = weights.place("q_norm.weight", config.head_dim)
    key_weight = weights.place("k_norm.weight", config.head_dim)
    qk_norm = HeadNorm(query_weight, key_weight, config.norm_eps)
    attention_class = _HeadGatedAttention if config.use_attention_gate else Attention
    return attention_class(weights, config, attention_type, qk_norm)


def load_lfm3(weights: Weights, config: Any) -> Decoder:
    """Load the decoder of a model whose text model has the type `lfm3`."""
    text_config = config.get_text_config()
    check_layer_types(text_config, CONVOLUTION, SLIDING)
    layer_class = _SandwichLayer if text_config.use_sandwich_norm else LfmLayer

    @cache  # Layers of one type share one.
    def attention_type(layer_type: str) -> AttentionType:
        device = weights.ops.device
        rope = load_rope(text_config, text_config.head_dim, device, layer_type=layer_type)
        window = text_config.sliding_window if layer_type == SLIDING else 0
        return AttentionType(rope, window=window)

    def load_layer(index: int) -> LfmLayer:
        layer_weights = weights / f"layers.{index}"
        layer_type = text_config.layer_types[index]
        mixer: Mixer
        if layer_type == CONVOLUTION:
            mixer = ShortConvolution(layer_weights / "conv", text_config)
        else:
            attention_weights = layer_weights / "self_attn"
            mixer = _load_attention(attention_weights, text_config, attention_type(layer_type))
        return layer_class(layer_weights, text_config, mixer, text_config.intermediate_size)

    return LfmDecoder(weights, config, map(load_layer, range(text_config.num_hidden_layers)))


LFM3 = text_only_spec(load_lfm3)

"""Llama's decoder, and those that differ from it in a few traits. Most vision models have one."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from types import MappingProxyType
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer, Layer, Scales
from engine._models.families.family import text_only_spec
from engine._models.families.qwen_experts import load_mlp
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.mlp import Mlp
from engine._models.layers.norms import RmsNorm
from engine._models.layers.rope import Rope, interleaved_mrope_axes, load_rope, sectioned_mrope_axes
from engine._ops.operands import Batch, HeadNorm, LayerCache

FULL = "full_attention"
SLIDING = "sliding_attention"


class Traits(msgspec.Struct, frozen=True, kw_only=True):
    """How a text model differs from Llama.

    A config may have options that its model ignores, so only those that the traits name are read.
    """

    qk_norm: bool = False
    experts: bool = False
    # If the config has a window, it applies in all layers, unless `layer_types` picks some.
    sliding_window: bool = False
    fused_qkv: bool = False  # The checkpoint has `qkv_proj`.
    fused_gate_up: bool = False  # The checkpoint has `gate_up_proj`.
    # These name the norms after attention, before the MLP and after the MLP.
    sandwich_norms: tuple[str, ...] = ()
    partial_rope: bool = False  # RoPE may rotate only the start of a head.
    interleaved_rope: bool = False  # RoPE rotates neighbouring values together.
    mrope_sections: tuple[int, ...] = ()  # These apply if the config has none.
    interleaved_mrope: bool = False  # M-RoPE's axes take turns, where otherwise each has a run.
    deepstack: bool = False
    query_temperature: bool = False  # Queries grow with their position.
    gemma: bool = False  # Norms are stored less 1, and token embeddings and queries are scaled.
    granite: bool = False  # Inputs, queries, each sublayer's output and the logits are scaled.


_MISTRAL = Traits(sliding_window=True)
_PHI = Traits(sliding_window=True, fused_qkv=True, fused_gate_up=True, partial_rope=True)
_QWEN2_VL = Traits(sliding_window=True, mrope_sections=(16, 24, 24))
_QWEN3_VL = Traits(
    qk_norm=True, mrope_sections=(24, 20, 20), interleaved_mrope=True, deepstack=True
)
_GEMMA2 = Traits(
    sliding_window=True,
    gemma=True,
    sandwich_norms=("post_attention", "pre_feedforward", "post_feedforward"),
)
_GLM = Traits(fused_gate_up=True, partial_rope=True, interleaved_rope=True)
_GLM4 = replace(_GLM, sandwich_norms=("post_self_attn", "post_attention", "post_mlp"))
_GLM4V = replace(_GLM4, mrope_sections=(8, 12, 12))

# These model types may be a whole checkpoint.
TEXT_ONLY: Mapping[str, Traits] = MappingProxyType(
    {
        "ernie4_5": Traits(interleaved_rope=True),
        "gemma2": _GEMMA2,
        "gemma3_text": replace(_GEMMA2, qk_norm=True),
        "glm": _GLM,
        "glm4": _GLM4,
        "granite": Traits(granite=True),
        "llama": Traits(),
        "ministral": _MISTRAL,
        "ministral3": Traits(sliding_window=True, query_temperature=True),
        "mistral": _MISTRAL,
        "phi3": _PHI,
        "qwen2": _MISTRAL,
        "qwen3": Traits(qk_norm=True, sliding_window=True),
        "qwen3_moe": Traits(qk_norm=True, sliding_window=True, experts=True),
    }
)
# The further types here are only ever part of a multimodal model.
TRAITS: Mapping[str, Traits] = MappingProxyType(
    {
        **TEXT_ONLY,
        "glm4v_text": _GLM4V,
        "glm_ocr_text": _GLM4V,
        "paddleocr_vl_text": Traits(mrope_sections=(16, 24, 24)),
        "phi4_multimodal": _PHI,
        "qwen2_5_vl_text": _QWEN2_VL,
        "qwen2_vl_text": _QWEN2_VL,
        "qwen3_vl_moe_text": replace(_QWEN3_VL, experts=True),
        "qwen3_vl_text": _QWEN3_VL,
    }
)


def unsupported_layer_types(config: Any, *supported: str) -> set[str]:
    """Return the config's types of layer that are neither full attention nor `supported`."""
    return set(getattr(config, "layer_types", None) or ()) - {FULL, *supported}


def check_layer_types(config: Any, *supported: str) -> None:
    """Refuse a model with layers that are neither full attention nor of a `supported` type."""
    unsupported = unsupported_layer_types(config, *supported)
    if unsupported:
        name = "sliding-window attention" if SLIDING in unsupported else min(unsupported)
        raise StartupError(f"model: {name} is not supported in this family")


def gemma_scales(config: Any, dtype: torch.dtype) -> Scales:
    """Return Gemma's factor for token embeddings, and its soft cap on the logits."""
    # In 16-bit arithmetic, this rounds the factor as it was rounded in training.
    embedding_scale = float(torch.tensor(config.hidden_size**0.5, dtype=dtype))
    return Scales(tokens=embedding_scale, cap=config.final_logit_softcapping or 0)


class _SandwichLayer:
    """A layer with a norm both before and after its attention, and likewise around its MLP."""

    def __init__(self, mixer: Attention, mlp: Mlp, norms: list[RmsNorm]) -> None:
        self.mixer = mixer
        self._mlp = mlp
        self._norms = norms

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, *layer_inputs: Tensor) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        x = after_attention(self.mixer(before_attention(x), batch, cache), x)
        return after_mlp(self._mlp(before_mlp(x)), x)


class _LayerLoader:
    """Loads the layers of a text model with given traits."""

    def __init__(
        self, weights: Weights, config: Any, traits: Traits, bidirectional: Collection[str]
    ) -> None:
        self._weights = weights
        self._config = config
        self._traits = traits
        self._bidirectional = bidirectional
        self._attention_types: dict[str, AttentionType] = {}  # Layers of one type share one.

    def load(self, index: int, layer_type: str) -> Layer:
        """Return the layer of that index, whose attention is of that type."""
        config = self._config
        weights = self._weights / f"layers.{index}"
        attention = self._load_attention(weights / "self_attn", layer_type)
        if self._traits.sandwich_norms:
            names = ("input", *self._traits.sandwich_norms)
            norms = [self._load_norm(weights / f"{name}_layernorm") for name in names]
            return _SandwichLayer(attention, self._load_dense_mlp(weights / "mlp"), norms)
        if self._traits.experts:
            return DecoderLayer(
                weights, config, attention, load_mlp(weights / "mlp", config, index)
            )
        return DecoderLayer(weights, config, attention, self._load_dense_mlp(weights / "mlp"))

    def _load_norm(self, weights: Weights) -> RmsNorm:
        config = self._config
        return RmsNorm(weights, config.hidden_size, config.rms_norm_eps, self._traits.gemma)

    def _load_dense_mlp(self, weights: Weights) -> Mlp:
        config = self._config
        activation = config.hidden_activation if self._traits.gemma else config.hidden_act
        is_fused = self._traits.fused_gate_up
        return Mlp(weights, config.hidden_size, config.intermediate_size, activation, is_fused)

    def _load_attention(self, weights: Weights, layer_type: str) -> Attention:
        qk_norm = None
        if self._traits.qk_norm:
            query_weight = self._load_head_norm(weights, "q_norm.weight")
            key_weight = self._load_head_norm(weights, "k_norm.weight")
            qk_norm = HeadNorm(query_weight, key_weight, self._config.rms_norm_eps)
        if layer_type not in self._attention_types:
            self._attention_types[layer_type] = self._make_attention_type(layer_type)
        return Attention(
            weights,
            self._config,
            self._attention_types[layer_type],
            qk_norm,
            interleaved=self._traits.interleaved_rope,
            fused=self._traits.fused_qkv,
        )

    def _load_head_norm(self, weights: Weights, name: str) -> Tensor:
        if self._traits.gemma:
            return weights.place(name, head_dim(self._config), full_precision=True).add_(1)
        return weights.place(name, head_dim(self._config))

    def _make_attention_type(self, layer_type: str) -> AttentionType:
        config = self._config
        traits = self._traits
        # A config has either one set of RoPE parameters, or one for each type of layer.
        rope_key = layer_type if layer_type in config.rope_parameters else None
        rope_parameters = config.rope_parameters[rope_key] if rope_key else config.rope_parameters
        factor = self._query_factor()

        def constant_scale(positions: Tensor) -> Tensor:
            return torch.full_like(positions, factor, dtype=torch.float32)

        def temperature(positions: Tensor) -> Tensor:
            steps: Tensor = positions // rope_parameters["original_max_position_embeddings"]
            return 1 + float(rope_parameters["llama_4_scaling_beta"]) * steps.log1p()

        query_scale = None
        if traits.query_temperature:
            query_scale = temperature
        elif factor != 1:
            query_scale = constant_scale

        window = 0
        if layer_type == SLIDING and config.sliding_window < config.max_position_embeddings:
            window = config.sliding_window
        soft_cap = config.attn_logit_softcapping if traits.gemma else None
        return AttentionType(
            self._load_rope(rope_parameters, rope_key),
            query_scale=query_scale,
            window=window,
            bidirectional=layer_type in self._bidirectional,
            cap=soft_cap or 0,
        )

    def _load_rope(self, parameters: Mapping[str, Any], rope_key: str | None) -> Rope:
        traits = self._traits
        rotary_dim = head_dim(self._config)
        if traits.partial_rope:
            rotary_dim = int(rotary_dim * parameters.get("partial_rotary_factor", 1))
        sections = ()
        if traits.mrope_sections:
            sections = parameters.get("mrope_section", traits.mrope_sections)
        if traits.interleaved_mrope:
            axes = interleaved_mrope_axes(sections, rotary_dim // 2)
        else:
            axes = sectioned_mrope_axes(sections)
        return load_rope(self._config, rotary_dim, self._weights.ops.device, axes, rope_key)

    def _query_factor(self) -> float:
        """Return the factor for queries, given that the ops divide by the root of a head's size."""
        config = self._config
        if self._traits.gemma:
            return float(config.query_pre_attn_scalar**-0.5 * head_dim(config) ** 0.5)
        if self._traits.granite:
            return float(config.attention_multiplier * head_dim(config) ** 0.5)
        return 1.0


def _layer_types(config: Any, traits: Traits) -> list[str]:
    """Return each layer's type of attention, or refuse a type that the traits do not allow."""
    if traits.sliding_window:
        check_layer_types(config, SLIDING)
    else:
        check_layer_types(config)
    has_window = traits.sliding_window and config.sliding_window
    default_type = SLIDING if has_window else FULL
    return getattr(config, "layer_types", None) or [default_type] * config.num_hidden_layers


def load_llama(weights: Weights, config: Any, bidirectional: Collection[str] = ()) -> Decoder:
    """Load the decoder of a model whose text model has a row in `TRAITS`.

    In layers of the `bidirectional` types, an image's tokens all attend to one another.
    """
    config = deepcopy(config)
    text_config = config.get_text_config()
    traits = TRAITS.get(text_config.model_type)
    if traits is None:
        raise StartupError(f"model: its text model, {text_config.model_type!r}, is not supported")
    if getattr(text_config, "use_bidirectional_attention", False):
        raise StartupError(
            "model: its text model has bidirectional attention, so it cannot generate"
        )
    layer_types = _layer_types(text_config, traits)

    scales = Scales()
    if traits.gemma:
        scales = gemma_scales(text_config, weights.ops.dtype)
    if traits.granite:
        # The residual stream is kept divided by its multiplier, which only the norms' eps notices.
        input_scale = text_config.embedding_multiplier / text_config.residual_multiplier
        scales = Scales(inputs=input_scale, logits=1 / text_config.logits_scaling)
        text_config.rms_norm_eps /= text_config.residual_multiplier**2

    loader = _LayerLoader(weights, text_config, traits, bidirectional)
    layers = (loader.load(index, layer_type) for index, layer_type in enumerate(layer_types))
    return Decoder(weights, config, layers, around_zero=traits.gemma, scales=scales)


LLAMA = text_only_spec(load_llama)

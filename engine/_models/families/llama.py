"""Llama's decoder, and those that differ from it in a few traits. Most vision models have one."""

from collections.abc import Collection
from copy import deepcopy
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer, Layer, Scales
from engine._models.families.qwen_experts import load_mlp
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.mlp import FeedForward, Mlp
from engine._models.layers.norms import RmsNorm
from engine._models.layers.rope import axes_in_runs, axes_in_turn, load_rope
from engine._ops.operands import Batch, HeadNorm, LayerCache

FULL, SLIDING = "full_attention", "sliding_attention"


class Traits(msgspec.Struct, frozen=True):
    """A config may name what its model ignores, so only these options are read."""

    qk_norm: bool = False
    experts: bool = False
    slides: bool = False  # in all layers if it has a window, unless `layer_types` picks some
    fused: tuple[str, ...] = ()  # of `qkv_proj` and `gate_up_proj`
    sandwich: tuple[str, ...] = ()  # the norms after attention, before the MLP and after it
    partial: bool = False  # rope may turn only the start of a head
    interleaved: bool = False  # it turns neighbours
    sections: tuple[int, ...] = ()  # of M-RoPE, by default
    in_turn: bool = False  # M-RoPE's axes take turns, where others have a run each
    deepstack: bool = False
    tempered: bool = False  # queries grow with their position
    gemma: bool = False  # norms are stored less 1, and tokens and queries have scales
    granite: bool = False  # inputs, queries, each part's output and logits have scales


_MISTRAL = Traits(slides=True)
_PHI = Traits(slides=True, fused=("qkv_proj", "gate_up_proj"), partial=True)
_QWEN_VL = Traits(slides=True, sections=(16, 24, 24))
_qwen3_vl = partial(Traits, qk_norm=True, sections=(24, 20, 20), in_turn=True, deepstack=True)
_gemma = partial(
    Traits,
    slides=True,
    gemma=True,
    sandwich=("post_attention", "pre_feedforward", "post_feedforward"),
)
_glm = partial(
    Traits,
    fused=("gate_up_proj",),
    partial=True,
    interleaved=True,
    sandwich=("post_self_attn", "post_attention", "post_mlp"),
)
TRAITS = MappingProxyType(
    {
        "llama": Traits(),
        **dict.fromkeys(("mistral", "ministral", "qwen2"), _MISTRAL),
        "ministral3": Traits(slides=True, tempered=True),
        "qwen3": Traits(qk_norm=True, slides=True),
        "qwen3_moe": Traits(qk_norm=True, slides=True, experts=True),
        **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _QWEN_VL),
        "qwen3_vl_text": _qwen3_vl(),
        "qwen3_vl_moe_text": _qwen3_vl(experts=True),
        "gemma2": _gemma(),
        "gemma3_text": _gemma(qk_norm=True),
        **dict.fromkeys(("phi3", "phi4_multimodal"), _PHI),
        "glm": _glm(sandwich=()),
        "glm4": _glm(),
        **dict.fromkeys(("glm4v_text", "glm_ocr_text"), _glm(sections=(8, 12, 12))),
        "granite": Traits(granite=True),
        "ernie4_5": Traits(interleaved=True),
        "paddleocr_vl_text": Traits(sections=(16, 24, 24)),
    }
)
# Those that are whole models too, where the others are only ever part of one.
TEXT_ONLY = ("gemma3_text", *(name for name in TRAITS if not name.endswith(("_text", "modal"))))


def check_layer_types(config: Any, *supported: str) -> None:
    if other := set(getattr(config, "layer_types", None) or ()) - {FULL, *supported}:
        what = "sliding-window attention" if SLIDING in other else min(other)
        raise StartupError(f"model: {what} is not supported in this family")


class _SandwichLayer:
    """A norm before each of its two parts, and one after."""

    def __init__(self, mixer: Attention, mlp: Mlp, norms: list[RmsNorm]) -> None:
        self.mixer, self._mlp, self._norms = mixer, mlp, norms

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, *own: Tensor) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        x = after_attention(self.mixer(before_attention(x), batch, cache), x)
        return after_mlp(self._mlp(before_mlp(x)), x)


def _attention_type(
    text: Any, traits: Traits, device: torch.device, bidirectional: Collection[str], name: str
) -> AttentionType:
    dim, keyed = head_dim(text), name in text.rope_parameters
    rope = text.rope_parameters[name] if keyed else text.rope_parameters
    turned = int(dim * rope.get("partial_rotary_factor", 1)) if traits.partial else dim
    sizes = rope.get("mrope_section", traits.sections) if traits.sections else ()
    axes = axes_in_turn(sizes, turned // 2) if traits.in_turn else axes_in_runs(sizes)

    factor = 1.0  # beside the root of a head's size, by which the ops divide
    if traits.gemma or traits.granite:
        own = text.query_pre_attn_scalar**-0.5 if traits.gemma else text.attention_multiplier
        factor = own * dim**0.5

    def query_scale(positions: Tensor) -> Tensor:
        if not traits.tempered:
            return torch.full_like(positions, factor, dtype=torch.float32)
        steps: Tensor = positions // rope["original_max_position_embeddings"]
        return 1 + float(rope["llama_4_scaling_beta"]) * steps.log1p()

    window = text.sliding_window if name == SLIDING else 0
    return AttentionType(
        load_rope(text, turned, device, axes, name if keyed else None),
        query_scale=query_scale if traits.tempered or factor != 1 else None,
        window=window if window < text.max_position_embeddings else 0,
        bidirectional=name in bidirectional,
        cap=(text.attn_logit_softcapping or 0) if traits.gemma else 0,
    )


def load_llama(weights: Weights, config: Any, bidirectional: Collection[str] = ()) -> Decoder:
    """In the layers of the types `bidirectional`, a picture's tokens all see one another."""
    config, ops = deepcopy(config), weights.ops
    text, scales = config.get_text_config(), Scales()
    if (traits := TRAITS.get(text.model_type)) is None:
        raise StartupError(f"model: its text model, {text.model_type!r}, is not supported")
    if getattr(text, "use_bidirectional_attention", False):
        raise StartupError("model: its text attends both ways, so it cannot generate")
    check_layer_types(text, *[SLIDING] * traits.slides)
    width, alike = text.hidden_size, SLIDING if traits.slides and text.sliding_window else FULL
    types = getattr(text, "layer_types", None) or [alike] * text.num_hidden_layers
    kind = cache(partial(_attention_type, text, traits, ops.device, bidirectional))
    if traits.gemma:  # rounded as it was in training, if the arithmetic is as narrow
        root = float(torch.tensor(width**0.5, dtype=ops.dtype))
        scales = Scales(tokens=root, cap=text.final_logit_softcapping or 0)
    if traits.granite:  # the stream is kept divided by its multiplier, which only `eps` notices
        inputs = text.embedding_multiplier / text.residual_multiplier
        scales = Scales(inputs=inputs, logits=1 / text.logits_scaling)
        text.rms_norm_eps /= text.residual_multiplier**2

    def attention(own: Weights, layer_type: str) -> Attention:
        norm = None
        if traits.qk_norm:
            stored = (
                own.place(f"{s}_norm.weight", head_dim(text), full_precision=traits.gemma)
                for s in "qk"
            )
            query, key = (each.add_(traits.gemma) for each in stored)
            norm = HeadNorm(query, key, text.rms_norm_eps)
        options: dict[str, Any] = {"interleaved": traits.interleaved}
        options["fused"] = "qkv_proj" in traits.fused
        return Attention(own, text, kind(layer_type), norm, **options)

    def dense(own: Weights) -> Mlp:
        activation = text.hidden_activation if traits.gemma else text.hidden_act
        return Mlp(own, width, text.intermediate_size, activation, "gate_up_proj" in traits.fused)

    def layer(index: int) -> Layer:
        own = weights / f"layers.{index}"
        mixer = attention(own / "self_attn", types[index])
        if traits.sandwich:
            places = (own / f"{name}_layernorm" for name in ("input", *traits.sandwich))
            norms = [RmsNorm(each, width, text.rms_norm_eps, traits.gemma) for each in places]
            return _SandwichLayer(mixer, dense(own / "mlp"), norms)
        mlp: FeedForward = (
            load_mlp(own / "mlp", text, index) if traits.experts else dense(own / "mlp")
        )
        return DecoderLayer(own, text, mixer, mlp)

    return Decoder(weights, config, map(layer, range(len(types))), traits.gemma, scales)

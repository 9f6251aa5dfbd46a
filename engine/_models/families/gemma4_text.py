"""Gemma 4's decoder. Most layers attend within a sliding window, and the others have wider heads.

In the large models, the full-attention layers use their keys as values too, and one model has
experts beside each MLP. E2B and E4B have an embedding of the token for each layer, and their last
layers read the KV cache of earlier layers.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder
from engine._models.families.family import text_only_spec
from engine._models.families.llama import SLIDING, check_layer_types, gemma_scales
from engine._models.layers.attention import Attention, AttentionType
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import Experts, Mlp
from engine._models.layers.norms import RmsNorm
from engine._models.layers.rope import load_rope
from engine._models.step import Step
from engine._ops.operands import Batch, HeadNorm, LayerCache

_MEDIA_TOKEN_FIELDS = ("image_token_id", "video_token_id", "audio_token_id")


def _load_norm(weights: Weights, config: Any) -> RmsNorm:
    return RmsNorm(weights, config.hidden_size, config.rms_norm_eps)


def _load_attention(
    weights: Weights, config: Any, attention_type: AttentionType, kv_source_layer: int | None
) -> Attention:
    head_dim = config.head_dim
    # The model does not scale its attention scores, so this undoes the op's scaling.
    query_weight = weights.place("q_norm.weight", head_dim, full_precision=True) * head_dim**0.5
    if kv_source_layer is None:
        key_weight = weights.place("k_norm.weight", head_dim, full_precision=True)
    else:
        key_weight = query_weight  # This layer makes no keys, so any weight will do.
        for unused in ("k_proj", "v_proj", "k_norm"):  # The published files have them all the same.
            weights.skip(unused)
    return Attention(
        weights,
        config,
        attention_type,
        HeadNorm(query_weight, key_weight, config.rms_norm_eps, values=True),
        keys_as_values=config.attention_k_eq_v and not attention_type.window,
        kv_source_layer=kv_source_layer,
    )


class _Moe:
    """Routed experts, whose output is added to the MLP's."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        num_experts = config.num_experts
        router = weights / "router"
        scale = router.place("scale", width, full_precision=True) * width**-0.5
        self._router_norm = partial(
            weights.ops.kernels.rms_norm, weight=scale, eps=config.rms_norm_eps
        )
        self._router = Linear(router, {"proj": num_experts}, width, bias=False, quantise=False)
        # Some NVFP4 checkpoints have the experts one module further down.
        is_nested = "moe.experts.0.gate_proj.weight_scale" in weights
        self._experts = Experts(
            weights / ("moe.experts" if is_nested else "experts"),
            num_experts,
            config.top_k_experts,
            width,
            config.moe_intermediate_size,
            config.hidden_activation,
            scales=router.place("per_expert_scale", num_experts, full_precision=True),
        )
        self._before_experts = _load_norm(weights / "pre_feedforward_layernorm_2", config)
        self._after_mlp = _load_norm(weights / "post_feedforward_layernorm_1", config)
        self._after_experts = _load_norm(weights / "post_feedforward_layernorm_2", config)

    def __call__(self, x: Tensor, mlp_output: Tensor) -> Tensor:
        routed = self._experts(self._before_experts(x), self._router(self._router_norm(x)))
        return self._after_experts(routed, add_to=self._after_mlp(mlp_output))


class _EmbeddingGate:
    """Adds a layer's own embedding of the token to the residual stream, through a gate."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        embedding_width = config.hidden_size_per_layer_input
        self._ops = weights.ops
        self._gate = Linear(
            weights, {"per_layer_input_gate": embedding_width}, width, bias=False, before_gelu=True
        )
        self._output = Linear(weights, {"per_layer_projection": width}, embedding_width, bias=False)
        self._norm = _load_norm(weights / "post_per_layer_input_norm", config)

    def __call__(self, x: Tensor, embedding: Tensor, scale: float) -> Tensor:
        gated = self._ops.kernels.multiply(self._gate(x, gelu=True), embedding)
        return self._norm(self._output(gated), x, scale)


class _Layer:
    """A layer with a norm both before and after its attention, and likewise around its MLP.

    `kv_source_layer` is the index of the layer whose KV cache it reads, if it has none of its own.
    """

    def __init__(
        self,
        weights: Weights,
        config: Any,
        attention_type: AttentionType,
        kv_source_layer: int | None,
    ) -> None:
        self.mixer = _load_attention(weights / "self_attn", config, attention_type, kv_source_layer)
        inner_width = config.intermediate_size
        if config.use_double_wide_mlp and kv_source_layer is not None:
            inner_width *= 2
        self._mlp = Mlp(weights / "mlp", config.hidden_size, inner_width, config.hidden_activation)
        self._moe = _Moe(weights, config) if config.enable_moe_block else None
        self._gate = _EmbeddingGate(weights, config) if config.hidden_size_per_layer_input else None
        self._before_attention = _load_norm(weights / "input_layernorm", config)
        self._after_attention = _load_norm(weights / "post_attention_layernorm", config)
        self._before_mlp = _load_norm(weights / "pre_feedforward_layernorm", config)
        self._after_mlp = _load_norm(weights / "post_feedforward_layernorm", config)
        self._output_scale = float(weights.take("layer_scalar", 1))

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, *layer_inputs: Tensor) -> Tensor:
        x = self._after_attention(self.mixer(self._before_attention(x), batch, cache), x)
        update = self._mlp(self._before_mlp(x))
        if self._moe:
            update = self._moe(x, update)
        if self._gate:
            return self._gate(self._after_mlp(update, x), layer_inputs[0], self._output_scale)
        return self._after_mlp(update, x, self._output_scale)


def _load_layers(weights: Weights, config: Any) -> Iterator[_Layer]:
    """Yield the layers. One that shares KV reads the last layer of its type that has a cache."""
    attention_types: dict[str, AttentionType] = {}
    last_with_cache: dict[str, int] = {}
    first_sharing_layer = config.num_hidden_layers - config.num_kv_shared_layers
    for index, layer_type in enumerate(config.layer_types):
        layer_config = config.per_layer_config[index]
        if layer_type not in attention_types:
            window = config.sliding_window if layer_type == SLIDING else 0
            bidirectional = bool(window and config.use_bidirectional_attention)
            device = weights.ops.device
            rope = load_rope(layer_config, layer_config.head_dim, device, layer_type=layer_type)
            attention_types[layer_type] = AttentionType(
                rope, window=window, bidirectional=bidirectional
            )

        if index < first_sharing_layer:
            last_with_cache[layer_type] = index
            kv_source_layer = None
        elif layer_type in last_with_cache:
            kv_source_layer = last_with_cache[layer_type]
        else:
            raise StartupError(f"model: layer {index} shares the keys of no earlier layer")
        layer_weights = weights / f"layers.{index}"
        yield _Layer(layer_weights, layer_config, attention_types[layer_type], kv_source_layer)


class _PerLayerEmbeddings:
    """Gives each layer a row of a table, mixed with a projection of the decoder's input."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        self._layer_width = config.hidden_size_per_layer_input
        total_width = config.num_hidden_layers * self._layer_width
        num_rows = config.vocab_size_per_layer_input
        if num_rows < config.vocab_size:
            raise StartupError("model: vocab_size_per_layer_input is less than vocab_size")
        # The table is half of E2B and is only ever looked up, so it is neither upcast nor packed.
        table = weights.take("embed_tokens_per_layer.weight", num_rows, total_width)
        smaller_dtype = min(weights.ops.dtype, table.dtype, key=lambda dtype: dtype.itemsize)
        self._table = table.to(weights.ops.device, smaller_dtype, copy=True)
        self._projection = Linear(
            weights, {"per_layer_model_projection": total_width}, width, bias=False
        )
        # The projection is to be divided by the root of the width, which only the eps notices.
        eps = config.rms_norm_eps * width
        self._norm = RmsNorm(weights / "per_layer_projection_norm", self._layer_width, eps)

    def __call__(self, token_ids: Tensor, x: Tensor) -> list[Tensor]:
        width = self._layer_width
        rows = self._table[token_ids].to(x.dtype).mul_(width**0.5).view(-1, width)
        mixed = self._norm(self._projection(x).view(-1, width), rows, 0.5**0.5)
        by_layer = mixed.view(len(x), -1, width).transpose(0, 1).contiguous()
        return list(by_layer)


class Gemma4Decoder(Decoder):
    """Gemma 4's decoder, which embeds the tokens that stand for media as padding."""

    def __init__(self, weights: Weights, config: Any) -> None:
        text_config = config.get_text_config()
        check_layer_types(text_config, SLIDING)
        if text_config.use_bidirectional_attention == "all":
            raise StartupError(
                "model: its text model has bidirectional attention, so it cannot generate"
            )
        activation = text_config.hidden_activation
        if activation != "gelu_pytorch_tanh":
            raise StartupError(f"model: the activation {activation!r} is not supported")
        scales = gemma_scales(text_config, weights.ops.dtype)
        super().__init__(weights, config, _load_layers(weights, text_config), scales=scales)

        self._per_layer_embeddings = None
        if text_config.hidden_size_per_layer_input:
            self._per_layer_embeddings = _PerLayerEmbeddings(weights, text_config)
        self._pad_token = text_config.pad_token_id or 0
        stated_ids = [getattr(config, field, None) for field in _MEDIA_TOKEN_FIELDS]
        media_ids = [token for token in stated_ids if token is not None]
        self._media_ids = torch.tensor(media_ids, dtype=torch.int32, device=weights.ops.device)

    def _without_media_tokens(self, ids: Tensor) -> Tensor:
        """Replace each token that stands for media with padding, even where no media is."""
        is_media_token = (ids[:, None] == self._media_ids).any(1)
        return ids.masked_fill(is_media_token, self._pad_token)

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(self._without_media_tokens(ids))

    def layer_inputs(self, step: Step[Tensor], x: Tensor) -> list[Tensor]:
        if self._per_layer_embeddings is None:
            return []
        self.select_adapters(step)
        ids = step.token_ids.masked_fill(step.media_rows >= 0, self._pad_token)
        return self._per_layer_embeddings(self._without_media_tokens(ids), x)


GEMMA4_TEXT = text_only_spec(Gemma4Decoder)

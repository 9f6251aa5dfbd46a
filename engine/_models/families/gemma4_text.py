"""Gemma 4's decoder. Most layers keep a window of keys, and the others have wider heads.

The large forms take their full layers' keys for values too, and one has experts beside each MLP.
E2B and E4B have an embedding for each layer, and their last layers read earlier layers' keys.
"""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, Scales
from engine._models.families.family import Family
from engine._models.families.llama import check_layer_types
from engine._models.layers.attention import Attention, AttentionType
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import Experts, Mlp
from engine._models.layers.norms import RmsNorm
from engine._models.layers.rope import load_rope
from engine._models.step import Step
from engine._ops.operands import Batch, HeadNorm, LayerCache

_SLIDING = "sliding_attention"
_MEDIA_IDS = ("image_token_id", "video_token_id", "audio_token_id")


def _norms(weights: Weights, config: Any, *names: str) -> list[RmsNorm]:
    return [RmsNorm(weights / name, config.hidden_size, config.rms_norm_eps) for name in names]


def _attention(weights: Weights, config: Any, kind: AttentionType, lender: int | None) -> Attention:
    dim = config.head_dim
    # The scores are not scaled, so this undoes what the op does.
    query = key = weights.place("q_norm.weight", dim, full_precision=True) * dim**0.5
    if lender is None:
        key = weights.place("k_norm.weight", dim, full_precision=True)
    else:
        for unused in ("k_proj", "v_proj", "k_norm"):  # which the published files have
            weights.skip(unused)
    norm = HeadNorm(query, key, config.rms_norm_eps, values=True)
    same = config.attention_k_eq_v and not kind.window
    return Attention(weights, config, kind, norm, keys_as_values=same, borrows=lender)


class _Mixture:
    """Routed experts, whose output joins the MLP's."""

    def __init__(self, weights: Weights, config: Any) -> None:
        router, width, count = weights / "router", config.hidden_size, config.num_experts
        scale = router.place("scale", width, full_precision=True) * width**-0.5
        self._router_norm = partial(
            weights.ops.kernels.rms_norm, weight=scale, eps=config.rms_norm_eps
        )
        self._router = Linear(router, {"proj": count}, width, bias=False, quantise=False)
        shape = (count, config.top_k_experts, width, config.moe_intermediate_size)
        scales = router.place("per_expert_scale", count, full_precision=True)
        self._experts = Experts(
            weights / "experts", *shape, config.hidden_activation, scales=scales
        )
        names = [f"post_feedforward_layernorm_{n}" for n in (1, 2)]
        self._norms = _norms(weights, config, "pre_feedforward_layernorm_2", *names)

    def __call__(self, x: Tensor, from_mlp: Tensor) -> Tensor:
        before, after_mlp, after = self._norms
        routed = self._experts(before(x), self._router(self._router_norm(x)))
        return after(routed, add_to=after_mlp(from_mlp))


class _EmbeddingGate:
    """Lets a layer's own embedding of the token in."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width, own = config.hidden_size, config.hidden_size_per_layer_input
        self._ops = weights.ops
        gate = {"per_layer_input_gate": own}
        self._gate = Linear(weights, gate, width, bias=False, before_gelu=True)
        self._output = Linear(weights, {"per_layer_projection": width}, own, bias=False)
        [self._norm] = _norms(weights, config, "post_per_layer_input_norm")

    def __call__(self, x: Tensor, embedding: Tensor, scale: float) -> Tensor:
        gated = self._ops.kernels.multiply(self._gate(x, gelu=True), embedding)
        return self._norm(self._output(gated), x, scale)


class _Layer:
    """A norm before and after each part. `lender` is the layer whose keys it reads, if any."""

    def __init__(
        self, weights: Weights, config: Any, kind: AttentionType, lender: int | None
    ) -> None:
        self.mixer = _attention(weights / "self_attn", config, kind, lender)
        inner = config.intermediate_size * (1 + (config.use_double_wide_mlp and lender is not None))
        self._mlp = Mlp(weights / "mlp", config.hidden_size, inner, config.hidden_activation)
        self._mixture = _Mixture(weights, config) if config.enable_moe_block else None
        self._gate = _EmbeddingGate(weights, config) if config.hidden_size_per_layer_input else None
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self._norms = _norms(weights, config, *(f"{name}_layernorm" for name in names))
        self._scale = float(weights.take("layer_scalar", 1))

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, *own: Tensor) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        x = after_attention(self.mixer(before_attention(x), batch, cache), x)
        y = self._mlp(before_mlp(x))
        y = self._mixture(x, y) if self._mixture else y
        if self._gate:
            return self._gate(after_mlp(y, x), own[0], self._scale)
        return after_mlp(y, x, self._scale)


def _layers(weights: Weights, text: Any) -> Iterator[_Layer]:
    kinds, lenders = {}, {}
    for index, name in enumerate(text.layer_types):
        config, shares = text.per_layer_config[index], text.num_kv_shared_layers
        if name not in kinds:
            window = text.sliding_window if name == _SLIDING else 0
            bidirectional = bool(window and text.use_bidirectional_attention)
            rope = load_rope(config, config.head_dim, weights.ops.device, layer_type=name)
            kinds[name] = AttentionType(rope, window=window, bidirectional=bidirectional)
        if index < text.num_hidden_layers - shares:
            lenders[name] = index
        elif name not in lenders:
            raise StartupError(f"model: layer {index} shares the keys of no earlier layer")
        lender = None if lenders[name] == index else lenders[name]
        yield _Layer(weights / f"layers.{index}", config, kinds[name], lender)


class _LayerEmbeddings:
    """For each layer, a row of a table mixed with a projection of the first embedding."""

    def __init__(self, weights: Weights, config: Any) -> None:
        ops, width, own = weights.ops, config.hidden_size, config.hidden_size_per_layer_input
        self._width, size = own, config.num_hidden_layers * own
        rows = config.vocab_size_per_layer_input
        if rows < config.vocab_size:
            raise StartupError("model: vocab_size_per_layer_input is less than vocab_size")
        # It is half of E2B and only ever looked up, so it is neither widened nor packed.
        table = weights.take("embed_tokens_per_layer.weight", rows, size)
        narrower = min(ops.dtype, table.dtype, key=attrgetter("itemsize"))
        self._table = table.to(ops.device, narrower, copy=True)
        self._projection = Linear(weights, {"per_layer_model_projection": size}, width, bias=False)
        # The projection is to be divided by the root of the width, which only `eps` notices.
        self._norm = RmsNorm(
            weights / "per_layer_projection_norm", own, config.rms_norm_eps * width
        )

    def __call__(self, ids: Tensor, x: Tensor) -> list[Tensor]:
        rows = self._table[ids].to(x.dtype).mul_(self._width**0.5).view(-1, self._width)
        mixed = self._norm(self._projection(x).view(-1, self._width), rows, 0.5**0.5)
        return list(mixed.view(len(x), -1, self._width).transpose(0, 1).contiguous())


class _Decoder(Decoder):
    def __init__(self, weights: Weights, config: Any) -> None:
        text = config.get_text_config()
        check_layer_types(text, _SLIDING)
        if text.use_bidirectional_attention == "all":
            raise StartupError("model: its text attends both ways, so it cannot generate")
        if text.hidden_activation != "gelu_pytorch_tanh":
            raise StartupError(f"model: the activation {text.hidden_activation!r} is not supported")
        # Rounded as it was in training, if the arithmetic is as narrow.
        root = float(torch.tensor(text.hidden_size**0.5, dtype=weights.ops.dtype))
        scales = Scales(tokens=root, cap=text.final_logit_softcapping or 0)
        super().__init__(weights, config, _layers(weights, text), scales=scales)
        self._own = _LayerEmbeddings(weights, text) if text.hidden_size_per_layer_input else None
        self._pad = text.pad_token_id or 0
        ids = [id_ for name in _MEDIA_IDS if (id_ := getattr(config, name, None)) is not None]
        self._media_ids = torch.tensor(ids, dtype=torch.int32, device=weights.ops.device)

    def _without_media(self, ids: Tensor) -> Tensor:
        """The tokens that stand for media are embedded as padding, even where no media is."""
        return ids.masked_fill((ids[:, None] == self._media_ids).any(1), self._pad)

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(self._without_media(ids))

    def layer_inputs(self, step: Step[Tensor], x: Tensor) -> list[Tensor]:
        if self._own is None:
            return []
        self.select_adapters(step, x.dtype)
        ids = step.token_ids.masked_fill(step.media_rows >= 0, self._pad)
        return self._own(self._without_media(ids), x)


class Gemma4Text(Family):
    def load_decoder(self, weights: Weights) -> Decoder:
        return _Decoder(weights, self.config)

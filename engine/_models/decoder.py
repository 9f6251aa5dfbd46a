"""The text decoder: a stack of layers over a flat batch of tokens."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import msgspec
import torch
from torch import Tensor

from engine._models.adapters import Adapters
from engine._models.checkpoint import Weights
from engine._models.layers.attention import Attention
from engine._models.layers.draft_head import DraftHead
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import FeedForward
from engine._models.layers.norms import RmsNorm
from engine._models.layers.recurrent import Recurrent
from engine._models.step import NO_LONGROPE, Step
from engine._ops.operands import Batch, Cache
from engine._ops.paging import lay_out

Mixer = Attention | Recurrent


class Layer(Protocol):
    """It calls nothing but kernels, and the same ones for each size of step, so that a step can be
    recorded and replayed. `own` is its share of `Decoder.layer_inputs`."""

    @property
    def mixer(self) -> Mixer: ...

    def __call__(self, x: Tensor, batch: Batch, cache: Any, *own: Tensor) -> Tensor: ...


class DecoderLayer:
    """A norm before each of its two parts."""

    def __init__(
        self,
        weights: Weights,
        config: Any,
        mixer: Mixer,
        mlp: FeedForward,
        around_zero: bool = False,
    ) -> None:
        norm = (config.hidden_size, config.rms_norm_eps, around_zero)
        self.mixer, self._mlp = mixer, mlp
        self._mixer_norm = RmsNorm(weights / "input_layernorm", *norm)
        self._mlp_norm = RmsNorm(weights / "post_attention_layernorm", *norm)

    def __call__(self, x: Tensor, batch: Batch, cache: Any, *own: Tensor) -> Tensor:
        x = self.mixer(self._mixer_norm(x), batch, cache, add_to=x)
        return self._mlp(self._mlp_norm(x), add_to=x)


class Scales(msgspec.Struct, frozen=True):
    """Factors around a decoder's layers."""

    tokens: float = 1  # of their embeddings
    inputs: float = 1  # of those and the media's alike
    logits: float = 1
    cap: float = 0  # which the logits then approach, by tanh


_NO_SCALES = Scales()


class _Stack:
    """Adjacent layers, from the one of index `first`."""

    def __init__(self, layers: list[Layer], adapters: Adapters | None, first: int = 0) -> None:
        self._layers, self._adapters, self.first = layers, adapters, first
        self._types = list(dict.fromkeys(layer.mixer.type for layer in layers))

    def masks(self, step: Step[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The last of its inputs."""
        return self._adapters.make_masks(step.adapters, dtype) if self._adapters else []

    def batches(self, step: Step[Tensor]) -> list[Batch]:
        return [kind.batch(step) for kind in self._types]

    def __call__(
        self,
        inputs: list[Tensor],
        batches: list[Batch],
        caches: list[Cache],
        deepstack: Sequence[Tensor] = (),
    ) -> Tensor:
        inputs = self._adapters.use_masks(inputs) if self._adapters else inputs
        (x, *own), by_type = inputs, dict(zip(self._types, batches, strict=True))
        for index, layer in enumerate(self._layers):
            cache = caches[self.first + index]
            x = layer(x, by_type[layer.mixer.type], cache, *own[index : index + 1])
            if index < len(deepstack):
                x += deepstack[index]
        return x


class Decoder:
    """A family may override `embed` and `layer_inputs`."""

    replayable = True  # whether a graph can hold its steps
    draft_head: DraftHead | None = None
    longrope_threshold = NO_LONGROPE
    routed = False  # whether each token picks its own experts

    def __init__(
        self,
        weights: Weights,
        config: Any,
        layers: Iterable[Layer],
        around_zero: bool = False,
        scales: Scales = _NO_SCALES,
        drafting: tuple[DraftHead, Layer] | None = None,
    ) -> None:
        ops, text = weights.ops, config.get_text_config()
        vocabulary, width = text.vocab_size, text.hidden_size
        self._ops, self.vocabulary, self.width, self.scales = ops, vocabulary, width, scales
        self._load_ends(weights, any(getattr(c, "tie_word_embeddings", 0) for c in (config, text)))
        self.routed = any(getattr(text, n, 0) for n in ("num_experts", "num_local_experts"))
        self._norm: Callable[[Tensor], Tensor]
        self._norm = RmsNorm(weights / "norm", width, text.rms_norm_eps, around_zero)
        layers = list(layers)
        self._cache_specs = [layer.mixer.cache_spec for layer in layers]
        self._adapters = weights.adapters
        stack = partial(_Stack, adapters=weights.adapters)
        self._layers = stack(layers)
        # Last layers that store nothing bear on the output rows alone.
        end = 1 + max(n for n, spec in enumerate(self._cache_specs) if not isinstance(spec, int))
        self._split = (
            (stack(layers[:end]), stack(layers[end:], first=end)) if layers[end:] else None
        )
        if drafting:
            self.draft_head, layer = drafting
            self._drafting = _Stack([layer], None, first=len(layers))
            self._cache_specs.append(layer.mixer.cache_spec)
        ropes = [layer.mixer.type.rope for layer in layers if isinstance(layer.mixer, Attention)]
        thresholds = [rope.longrope_threshold for rope in ropes]
        self.longrope_threshold = min(thresholds, default=NO_LONGROPE)
        self.layout = lay_out(self._cache_specs, ops.cache_dtype.itemsize)

    def _load_ends(self, weights: Weights, tied: bool) -> None:
        """Rank 0 has the head, and the last rank the embeddings, unless they are the head."""
        ops = self._ops
        shape = (self.vocabulary, self.width)
        table_name = "embed_tokens.weight"
        if tied and table_name not in weights and "lm_head.weight" in weights:
            table_name = "lm_head.weight"  # Of two tied weights, a trainer may save either.
        table = weights.take(table_name, *shape)
        tied = tied and "lm_head.weight" not in weights
        self._embedding = None
        if ops.ranks.rank == (0 if tied else ops.ranks.size - 1):
            self._embedding = ops.packer.pack(
                table
            )  # never quantised, as a step reads only a few rows
        self._head: Callable[[Tensor], Tensor]
        if ops.ranks.rank:
            weights.skip("lm_head")
        elif tied and self._embedding:
            head = ops.packer.pack(table, int8=True) if weights.int8 else self._embedding
            self._head = partial(ops.kernels.linear, weight=head)
        else:
            self._head = Linear(weights, {"lm_head": shape[0]}, shape[1], quantise=weights.int8)

    def allocate_cache(self, blocks: int) -> list[Cache]:
        """For each layer, what it asks for."""
        return self._ops.allocate_cache(self._cache_specs, blocks)

    def unload(self) -> None:
        """Let go of the weights, whoever still holds the decoder."""
        vars(self).clear()

    def embed(self, ids: Tensor) -> Tensor:
        if self._embedding is None:
            return ids.new_zeros(len(ids), self.width, dtype=self._ops.dtype)
        return _times(self._ops.kernels.embed(ids, self._embedding), self.scales.tokens)

    def select_adapters(self, step: Step[Tensor], dtype: torch.dtype) -> None:
        """Give each row its own adapter in the matmuls that come before the layers."""
        if self._adapters:
            self._adapters.use_masks(self._adapters.make_masks(step.adapters, dtype))

    def layer_inputs(self, step: Step[Tensor], x: Tensor) -> list[Tensor]:
        """Nothing, or a contiguous tensor for each layer. `x` has the media in it."""
        return []

    def forward(self, step: Step[Tensor], caches: list[Cache], every_row: bool = True) -> Tensor:
        """Each row's last hidden state, normalised. Without `every_row`, only those of the
        output rows are valid."""
        return self._norm(self.hidden_states(step, *self._inputs(step), caches, every_row))

    def draft(self, step: Step[Tensor], caches: list[Cache], states: Tensor) -> Tensor:
        """As `forward`, for a `drafting` step. `states` are what the step before gave."""
        assert self.draft_head is not None
        x = self.draft_head.join(self._inputs(step)[0], states)
        return self.draft_head.norm(self._run(self._drafting, step, [x], caches))

    def _inputs(self, step: Step[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Embeddings wider than the model have a further width to add after each of the first
        layers (deepstack)."""
        x, deep = self.embed(step.token_ids), []
        if step.embeddings:
            pieces, is_media = [*step.embeddings], step.media_rows[:, None] >= 0
            rows = (torch.cat(pieces) if len(pieces) > 1 else pieces[0])[step.media_rows]
            first, *deep = rows.to(x.dtype).masked_fill_(~is_media, 0).split(x.shape[1], dim=1)
            x = torch.where(is_media, first, x)
        if self._ops.ranks.size > 1:  # one has the tokens' embeddings, and one the media's
            x, *deep = (self._ops.kernels.all_reduce(each.contiguous()) for each in (x, *deep))
        return _times(x, self.scales.inputs), deep

    def hidden_states(
        self,
        step: Step[Tensor],
        x: Tensor,
        deep: list[Tensor],
        caches: list[Cache],
        every_row: bool,
    ) -> Tensor:
        inputs, outputs = [x, *self.layer_inputs(step, x)], step.output_rows
        if deep:
            inputs += self._layers.masks(step, x.dtype)
            return self._layers(inputs, self._layers.batches(step), caches, deep)
        if every_row or not self._split or len(outputs) == len(x):
            return self._run(self._layers, step, inputs, caches)
        storing, rest = self._split
        x = self._run(storing, step, inputs[: 1 + rest.first], caches)
        if len(outputs):
            inputs = [each[outputs] for each in (x, *inputs[1 + rest.first :])]
            x[outputs] = self._run(rest, step.of_outputs(), inputs, caches)
        return x

    def _run(
        self, stack: _Stack, step: Step[Tensor], inputs: list[Tensor], caches: list[Cache]
    ) -> Tensor:
        inputs = inputs + stack.masks(step, inputs[0].dtype)
        return self._ops.kernels.run(stack, inputs, stack.batches(step), caches)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, scale, cap = self._head(hidden), self.scales.logits, self.scales.cap
        return logits.float().mul_(scale / cap).tanh_().mul_(cap) if cap else _times(logits, scale)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)

"""The text decoder: a stack of layers over a flat batch of tokens."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.layers.attention import Attention
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import FeedForward
from engine._models.layers.norms import RmsNorm
from engine._models.layers.recurrent import Recurrent
from engine._models.step import Step
from engine._ops.operands import Batch, Cache
from engine._ops.paging import lay_out

Mixer = Attention | Recurrent


class Layer(Protocol):
    """It calls nothing but ops, and the same ones for each size of step, so that a step can be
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


class Decoder:
    """A family may override `embed`, `layer_inputs` and `logits`."""

    def __init__(
        self, weights: Weights, config: Any, layers: Iterable[Layer], around_zero: bool = False
    ) -> None:
        ops, text = weights.ops, config.get_text_config()
        vocabulary, width = text.vocab_size, text.hidden_size
        table = weights.take("embed_tokens.weight", vocabulary, width)
        self._ops, self.vocabulary, self.width = ops, vocabulary, width
        self._embedding = ops.pack(table)  # never quantised, as a step reads only a few rows
        self._head: Callable[[Tensor], Tensor]
        tied = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
        if "lm_head.weight" in weights or not tied:
            self._head = Linear(weights, {"lm_head": vocabulary}, width, bias=False)
        else:
            head = ops.pack(table, int8=True) if weights.int8 else self._embedding
            self._head = partial(ops.linear, weight=head)
        self.norm = RmsNorm(weights / "norm", width, text.rms_norm_eps, around_zero)
        self._layers = list(layers)
        self._types = list(dict.fromkeys(layer.mixer.type for layer in self._layers))
        self._cache_specs = [layer.mixer.cache_spec for layer in self._layers]
        self.layout = lay_out(self._cache_specs, ops.dtype.itemsize)

    def allocate_cache(self, blocks: int) -> list[Cache]:
        """For each layer, what it asks for."""
        return self._ops.allocate_cache(self._cache_specs, blocks)

    def unload(self) -> None:
        """Let go of the weights, whoever still holds the decoder."""
        vars(self).clear()

    def embed(self, ids: Tensor) -> Tensor:
        return self._ops.embed(ids, self._embedding)

    def layer_inputs(self, step: Step[Tensor], x: Tensor) -> list[Tensor]:
        """Nothing, or a contiguous tensor for each layer. `x` has the media in it."""
        return []

    def forward(self, step: Step[Tensor], caches: list[Cache]) -> Tensor:
        """Each row's last hidden state, before `norm`. They are valid until the next call.

        Embeddings wider than the model have a further width to add after each of the first
        layers (deepstack).
        """
        x = self.embed(step.token_ids)
        batches, deep = [kind.batch(step) for kind in self._types], []
        if step.embeddings:
            pieces, is_media = [*step.embeddings], step.media_rows[:, None] >= 0
            rows = (torch.cat(pieces) if len(pieces) > 1 else pieces[0])[step.media_rows]
            first, *deep = rows.to(x.dtype).masked_fill_(~is_media, 0).split(x.shape[1], dim=1)
            x = torch.where(is_media, first, x)
        inputs = [x, *self.layer_inputs(step, x)]
        if deep:
            return self._run_layers(inputs, batches, caches, deep)
        return self._ops.run(self._run_layers, inputs, batches, caches)

    def _run_layers(
        self,
        inputs: list[Tensor],
        batches: list[Batch],
        caches: list[Cache],
        deepstack: Sequence[Tensor] = (),
    ) -> Tensor:
        (x, *own), by_type = inputs, dict(zip(self._types, batches, strict=True))
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            x = layer(x, by_type[layer.mixer.type], cache, *own[index : index + 1])
            if index < len(deepstack):
                x += deepstack[index]
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self.norm(hidden))

"""The text decoder: a stack of layers over a flat batch of tokens."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.layers.attention import Attention
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import FeedForward
from engine._models.layers.norms import RmsNorm
from engine._models.step import Step
from engine._ops.reference import Batch, LayerCache


class DecoderLayer:
    def __init__(self, weights: Weights, config: Any, attention: Attention, mlp: FeedForward):
        shape = (config.hidden_size, config.rms_norm_eps)
        self.attention, self._mlp = attention, mlp
        self.static = attention.static and mlp.static
        self._attention_norm = RmsNorm(weights / "input_layernorm", *shape)
        self._mlp_norm = RmsNorm(weights / "post_attention_layernorm", *shape)

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        x = self.attention(self._attention_norm(x), batch, cache, add_to=x)
        return self._mlp(self._mlp_norm(x), add_to=x)


class Decoder:
    """It is `static` if its layers call nothing but ops, and the same ones for each size of step.
    A step can then be recorded and replayed."""

    def __init__(self, weights: Weights, config: Any, layers: Iterable[DecoderLayer]) -> None:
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
        self._norm = RmsNorm(weights / "norm", width, text.rms_norm_eps)
        self._layers = list(layers)
        self._types = list(dict.fromkeys(layer.attention.type for layer in self._layers))
        self.static = all(layer.static for layer in self._layers)
        self._cache_specs = [layer.attention.cache_spec for layer in self._layers]
        self.block_bytes = sum(spec.block_values for spec in self._cache_specs) * ops.dtype.itemsize

    def allocate_cache(self, blocks: int) -> list[LayerCache]:
        """For each layer, what it asks for."""
        return self._ops.allocate_cache(self._cache_specs, blocks)

    def unload(self) -> None:
        """Let go of the weights, whoever still holds the decoder."""
        del self._embedding, self._head, self._norm, self._layers, self._types

    def forward(self, step: Step[Tensor], caches: list[LayerCache]) -> Tensor:
        """The last hidden states of the step's output rows.

        Embeddings wider than the model have a further width to add after each of the first
        layers (deepstack).
        """
        x = self._ops.embed(step.token_ids, self._embedding)
        batches, deep = [kind.batch(step) for kind in self._types], []
        if step.embeddings:
            pieces, is_media = [*step.embeddings], step.media_rows[:, None] >= 0
            rows = (torch.cat(pieces) if len(pieces) > 1 else pieces[0])[step.media_rows]
            first, *deep = rows.to(x.dtype).masked_fill_(~is_media, 0).split(x.shape[1], dim=1)
            x = torch.where(is_media, first, x)
        if self.static and not deep:
            x = self._ops.run(self._run_layers, x, batches, caches)
        else:
            x = self._run_layers(x, batches, caches, deep)
        return x if len(step.output_rows) == len(x) else x[step.output_rows]

    def _run_layers(
        self,
        x: Tensor,
        batches: list[Batch],
        caches: list[LayerCache],
        deepstack: Sequence[Tensor] = (),
    ) -> Tensor:
        by_type = dict(zip(self._types, batches, strict=True))
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            x = layer(x, by_type[layer.attention.type], cache)
            if index < len(deepstack):
                x += deepstack[index]
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))

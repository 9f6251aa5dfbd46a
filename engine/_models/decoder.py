"""The text decoder, which runs a stack of layers over a flat batch of tokens.

The scheduler thread loads and runs it. With tensor parallelism, each other rank's process has a
decoder too, which holds that rank's shard of the weights.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import msgspec
import torch
from torch import Tensor

from engine._models.adapters.store import AdapterStore
from engine._models.checkpoint import Weights
from engine._models.layers.attention import Attention
from engine._models.layers.draft_head import DraftHead
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import FeedForward
from engine._models.layers.ngram_embedding import NgramEmbedding
from engine._models.layers.norms import RmsNorm
from engine._models.layers.recurrent import Recurrent
from engine._models.layers.short_convolution import ShortConvolution
from engine._models.step import NO_LONGROPE, Step
from engine._ops.kernels import Layers
from engine._ops.operands import Batch, Cache
from engine._ops.paging import lay_out

# A mixer is the part of a layer that passes information between tokens.
Mixer = Attention | Recurrent | ShortConvolution


class Layer(Protocol):
    """One layer of a decoder.

    It calls nothing but kernels, and always the same ones for a given size of step, so that a step
    can be recorded and replayed. Only a decoder that is not `replayable` may have other layers.
    """

    @property
    def mixer(self) -> Mixer | NgramEmbedding:
        """Return the layer's attention or recurrent part, which says what it caches."""

    def __call__(self, x: Tensor, batch: Batch, cache: Any, *layer_input: Tensor) -> Tensor:
        """Return the next hidden states. `layer_input` is its item of `Decoder.layer_inputs`."""


class DecoderLayer:
    """A pre-norm layer, in which a mixer and then an MLP each add to the residual stream."""

    def __init__(
        self,
        weights: Weights,
        config: Any,
        mixer: Mixer,
        mlp: FeedForward,
        around_zero: bool = False,
    ) -> None:
        width = config.hidden_size
        eps = config.rms_norm_eps
        self.mixer = mixer
        self._mlp = mlp
        self._mixer_norm = RmsNorm(weights / "input_layernorm", width, eps, around_zero)
        self._mlp_norm = RmsNorm(weights / "post_attention_layernorm", width, eps, around_zero)

    def __call__(self, x: Tensor, batch: Batch, cache: Any, *layer_input: Tensor) -> Tensor:
        x = self.mixer(self._mixer_norm(x), batch, cache, add_to=x)
        return self._mlp(self._mlp_norm(x), add_to=x)


class Scales(msgspec.Struct, frozen=True):
    """The factors that a decoder applies before and after its layers."""

    tokens: float = 1  # This multiplies the embeddings of tokens.
    inputs: float = 1  # This multiplies the embeddings of tokens and of media alike.
    logits: float = 1
    cap: float = 0  # Unless it is 0, the scaled logits are soft-capped to it with tanh.


_NO_SCALES = Scales()


class _LayerStack:
    """Adjacent layers, which the kernels run as one unit.

    Its inputs are one list: the hidden states, then a tensor for each layer if the family has
    such, and last those that give each row its adapter.
    """

    def __init__(
        self, layers: list[Layer], adapters: AdapterStore | None, first_layer: int = 0
    ) -> None:
        self._layers = layers
        self._adapters = adapters
        self.first_layer = first_layer
        self._mixer_types = list(dict.fromkeys(layer.mixer.type for layer in layers))

    def adapter_inputs(self, step: Step[Tensor]) -> list[Tensor]:
        """Return the adapters' tensors, with which the list of inputs must end."""
        return self._adapters.step_inputs(step.adapters) if self._adapters else []

    def with_selected_adapters(self) -> Layers:
        """Return the stack for the kernels, which record steps with adapters apart."""
        if self._adapters and self._adapters.selected:
            return _AdaptedStack(self, self._adapters.num_changes)
        return self

    def batches(self, step: Step[Tensor]) -> list[Batch]:
        """Return the step's attention metadata for each type of mixer among these layers."""
        return [mixer_type.batch(step) for mixer_type in self._mixer_types]

    def __call__(
        self,
        inputs: list[Tensor],
        batches: list[Batch],
        caches: list[Cache],
        deepstack: Sequence[Tensor] = (),
    ) -> Tensor:
        if self._adapters:
            inputs = self._adapters.take_step_inputs(inputs)
        x, *layer_inputs = inputs
        batch_by_type = dict(zip(self._mixer_types, batches, strict=True))
        for index, layer in enumerate(self._layers):
            batch = batch_by_type[layer.mixer.type]
            cache = caches[self.first_layer + index]
            if layer_inputs:
                x = layer(x, batch, cache, layer_inputs[index])
            else:
                x = layer(x, batch, cache)
            if index < len(deepstack):
                x += deepstack[index]
        return x


class _AdaptedStack(msgspec.Struct, frozen=True):
    """A stack that runs with adapters. As a key, it changes when one is added or removed."""

    stack: _LayerStack
    num_changes: int

    def __call__(self, inputs: list[Tensor], batches: list[Batch], caches: list[Cache]) -> Tensor:
        return self.stack(inputs, batches, caches)


class Decoder:
    """A text model: its embeddings, its layers, its last norm and its LM head.

    A family may override `embed` and `layer_inputs`.
    """

    replayable = True  # A graph or a tape can hold its steps.
    takes_fp8_cache = True
    takes_tensor_parallelism = True
    draft_head: DraftHead | None = None
    longrope_threshold = NO_LONGROPE
    is_moe = False

    def __init__(
        self,
        weights: Weights,
        config: Any,
        layers: Iterable[Layer],
        around_zero: bool = False,
        scales: Scales = _NO_SCALES,
        drafting: tuple[DraftHead, Layer] | None = None,
    ) -> None:
        """Load the decoder. `drafting` is the model's MTP head and that head's layer."""
        text_config = config.get_text_config()
        self._ops = weights.ops
        self._adapters = weights.adapters
        self.vocabulary = text_config.vocab_size
        self.width = text_config.hidden_size
        self.scales = scales
        self.is_moe = any(  # Some configs describe a dense MLP as one expert.
            (getattr(text_config, field, 0) or 0) > 1
            for field in ("num_experts", "num_local_experts")
        )
        is_tied = any(
            getattr(section, "tie_word_embeddings", False) for section in (config, text_config)
        )
        self._load_embedding_and_head(weights, is_tied)
        self._norm = self._load_norm(weights, text_config, around_zero)

        layers = list(layers)  # A lazy iterable loads its layers here.
        self._layers = _LayerStack(layers, self._adapters)
        self._split_stacks = _split_off_kv_sharing_layers(layers, self._adapters)
        self._cache_specs = [layer.mixer.cache_spec for layer in layers]
        if drafting:
            self.draft_head, mtp_layer = drafting
            self._mtp_stack = _LayerStack([mtp_layer], adapters=None, first_layer=len(layers))
            self._cache_specs.append(mtp_layer.mixer.cache_spec)
        self.layout = lay_out(self._cache_specs, self._ops.cache_dtype.itemsize)

        ropes = [layer.mixer.type.rope for layer in layers if isinstance(layer.mixer, Attention)]
        thresholds = [rope.longrope_threshold for rope in ropes]
        self.longrope_threshold = min(thresholds, default=NO_LONGROPE)

    def _load_norm(
        self, weights: Weights, text_config: Any, around_zero: bool
    ) -> Callable[[Tensor], Tensor]:
        """Load what turns the last layer's output into the input of the head."""
        return RmsNorm(weights / "norm", self.width, text_config.rms_norm_eps, around_zero)

    def _load_embedding_and_head(self, weights: Weights, is_tied: bool) -> None:
        """Put the head on rank 0, and the embeddings on the last rank unless they are the head."""
        ops = self._ops
        table_name = "embed_tokens.weight"
        if is_tied and table_name not in weights and "lm_head.weight" in weights:
            table_name = "lm_head.weight"  # Of two tied weights, a trainer may save either.
        table = weights.take(table_name, self.vocabulary, self.width)
        table_is_head = is_tied and "lm_head.weight" not in weights

        embedding_rank = 0 if table_is_head else ops.ranks.size - 1
        self._embedding = None
        if ops.ranks.rank == embedding_rank:
            # It is never quantised, as a step reads only a few of its rows.
            self._embedding = ops.packer.pack(table)

        head_weights = weights.for_head()
        self._head: Callable[[Tensor], Tensor]
        if ops.ranks.rank != 0:
            weights.skip("lm_head")
        elif table_is_head:
            assert self._embedding is not None
            head = ops.packer.pack(table, int8=True) if head_weights.int8 else self._embedding
            self._head = partial(ops.kernels.linear, weight=head)
        else:
            self._head = Linear(head_weights, {"lm_head": self.vocabulary}, self.width)

    def allocate_cache(self, blocks: int) -> list[Cache]:
        """Allocate this many blocks, and return each layer's cache."""
        return self._ops.allocate_cache(self._cache_specs, blocks)

    def unload(self) -> None:
        """Free the weights, even if something still refers to the decoder."""
        vars(self).clear()

    def embed(self, ids: Tensor) -> Tensor:
        """Return the embeddings of these tokens, or zeros on a rank that lacks the table."""
        if self._embedding is None:
            return ids.new_zeros(len(ids), self.width, dtype=self._ops.dtype)
        return _scale_in_place(self._ops.kernels.embed(ids, self._embedding), self.scales.tokens)

    def select_adapters(self, step: Step[Tensor]) -> None:
        """Give each row its own adapter in the matmuls that come before the layers."""
        if self._adapters:
            self._adapters.take_step_inputs(self._adapters.step_inputs(step.adapters))

    def layer_inputs(self, step: Step[Tensor], x: Tensor) -> list[Tensor]:
        """Return a further contiguous input for each layer, or an empty list.

        `x` has the step's input embeddings, with those of the media in their places.
        """
        return []

    def forward(self, step: Step[Tensor], caches: list[Cache], every_row: bool = True) -> Tensor:
        """Return each row's last hidden state, normalised.

        Without `every_row`, only the states of the step's output rows are valid.
        """
        x, deepstack = self._input_embeddings(step)
        x = self.hidden_states(step, x, deepstack, caches, every_row)
        del deepstack  # The norm may need its memory.
        return self._norm(x)

    def draft(self, step: Step[Tensor], caches: list[Cache], states: Tensor) -> Tensor:
        """Run the MTP head on a `drafting` step, and return its normalised hidden states.

        `states` are the hidden states that the step before gave.
        """
        assert self.draft_head is not None
        x = self.draft_head.join(self._input_embeddings(step)[0], states)
        return self.draft_head.norm(self._run_stack(self._mtp_stack, step, [x], caches))

    def _input_embeddings(self, step: Step[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the input of the first layer, and the deepstack features.

        A media embedding may be several times as wide as the model. Its first part replaces the
        token's embedding. Each further part is added after one of the first layers (deepstack).
        """
        x = self.embed(step.token_ids)
        deepstack: list[Tensor] = []
        if step.embeddings:
            pieces = list(step.embeddings)
            is_media = step.media_rows[:, None] >= 0
            media = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            media = media[step.media_rows]
            media = media.to(x.dtype).masked_fill_(~is_media, 0)
            media_inputs, *deepstack = media.split(x.shape[1], dim=1)
            x = torch.where(is_media, media_inputs, x)
        if self._ops.ranks.size > 1:
            # One rank has the tokens' embeddings, and one has the media's. The others add zeros.
            all_reduce = self._ops.kernels.all_reduce
            x = all_reduce(x.contiguous())
            deepstack = [all_reduce(features.contiguous()) for features in deepstack]
        return _scale_in_place(x, self.scales.inputs), deepstack

    def hidden_states(
        self,
        step: Step[Tensor],
        x: Tensor,
        deep: list[Tensor],
        caches: list[Cache],
        every_row: bool,
    ) -> Tensor:
        """Run the layers on the input embeddings `x`, with the deepstack features `deep`."""
        inputs = [x, *self.layer_inputs(step, x)]
        output_rows = step.output_rows
        if deep:
            inputs += self._layers.adapter_inputs(step)
            return self._layers(inputs, self._layers.batches(step), caches, deep)
        if every_row or not self._split_stacks or len(output_rows) == len(x):
            return self._run_stack(self._layers, step, inputs, caches)

        caching_stack, sharing_stack = self._split_stacks
        num_caching_inputs = 1 + sharing_stack.first_layer  # These are `x` and one for each layer.
        x = self._run_stack(caching_stack, step, inputs[:num_caching_inputs], caches)
        if len(output_rows):
            inputs = [x, *inputs[num_caching_inputs:]]
            inputs = [tensor[output_rows] for tensor in inputs]
            x[output_rows] = self._run_stack(sharing_stack, step.of_outputs(), inputs, caches)
        return x

    def _run_stack(
        self, stack: _LayerStack, step: Step[Tensor], inputs: list[Tensor], caches: list[Cache]
    ) -> Tensor:
        """Run a stack through the kernels, which may record its calls and replay them."""
        inputs = inputs + stack.adapter_inputs(step)
        if not self.replayable:
            return stack(inputs, stack.batches(step), caches)
        layers = stack.with_selected_adapters()
        return self._ops.kernels.run(layers, inputs, stack.batches(step), caches)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of normalised hidden states. Only rank 0 has the head for this."""
        logits = self._head(hidden)
        scale = self.scales.logits
        cap = self.scales.cap
        if cap:
            return logits.float().mul_(scale / cap).tanh_().mul_(cap)
        return _scale_in_place(logits, scale)


def _split_off_kv_sharing_layers(
    layers: list[Layer], adapters: AdapterStore | None
) -> tuple[_LayerStack, _LayerStack] | None:
    """Return the layers up to the last one that writes a cache, and those after it, if any.

    The later layers only read the KV cache of earlier ones. No other token depends on what they
    compute, so they need to run only on a step's output rows.
    """
    caching_indices = [
        index for index, layer in enumerate(layers) if not isinstance(layer.mixer.cache_spec, int)
    ]
    first_sharing = caching_indices[-1] + 1
    if first_sharing == len(layers):
        return None
    caching_stack = _LayerStack(layers[:first_sharing], adapters)
    sharing_stack = _LayerStack(layers[first_sharing:], adapters, first_layer=first_sharing)
    return caching_stack, sharing_stack


def _scale_in_place(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)

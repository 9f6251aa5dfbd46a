"""Adds the embeddings of a token's n-grams to its residual streams.

`transformers` calls this a per-layer embedding (PLE). The scheduler thread runs it, as does each
other rank, which has all of its weights. It computes with torch.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.ngram_table import NgramTable
from engine._models.layers.recurrent import RecurrentType
from engine._models.layers.residual_streams import StreamNorm
from engine._ops.operands import Batch, StateCache
from engine._ops.paging import StateSpec
from engine._ops.token_history import TokenHistory


class NgramEmbedding:
    """A layer that gates the n-grams' embedding for each stream, and convolves it over the tokens.

    It is its own mixer. A sequence's last token ids and the convolution's last inputs are a
    recurrent state, in cells of `cell_values`, so they are saved and resumed as the others are.
    """

    type = RecurrentType()

    def __init__(self, weights: Weights, config: Any, cell_values: int) -> None:
        self._width = config.hidden_size
        self._streams_width = config.hc_count * config.hidden_size
        self._ngram_size = config.ngram_size  # This is also the convolution's dilation.
        self._table = NgramTable(weights / "ple_embedding", config)
        self._key = Linear(weights, {"key_proj": self._streams_width}, config.ple_embed_dim)
        self._value = Linear(weights, {"value_proj": self._width}, config.ple_embed_dim)
        self._key_norm = StreamNorm(weights / "norm_key", config)
        self._query_norm = StreamNorm(weights / "norm_query", config)
        self._convolution_norm = StreamNorm(weights / "norm_conv", config)
        num_taps = config.ple_conv_kernel_size
        taps = weights.take("conv1d.weight", self._streams_width, 1, num_taps)[:, 0].T
        self._taps = weights.ops.place(taps.flip(0), full_precision=True)  # The newest is first.

        self._num_saved_ids = config.ngram_size - 1
        self._num_saved_inputs = (num_taps - 1) * config.ngram_size
        self._state_size = self._num_saved_ids + self._num_saved_inputs * self._streams_width
        self.cache_spec = StateSpec(math.ceil(self._state_size / cell_values), cell_values)

    @property
    def mixer(self) -> "NgramEmbedding":
        """Return the part that says what the layer caches."""
        return self

    def __call__(self, x: Tensor, batch: Batch, cache: StateCache, *layer_input: Tensor) -> Tensor:
        """Add to the streams `x` in place. The layer's input is the step's token ids."""
        [token_ids] = layer_input
        num_cells, cell_values = self.cache_spec
        cells = cache.cells[:, :, :cell_values]
        cell_numbers = cache.first + torch.arange(num_cells, device=x.device)
        columns = cell_numbers // cells.shape[1]
        slots = cell_numbers % cells.shape[1]
        state = cells[batch.tables[:, cache.blocks + columns], slots].flatten(1)
        saved_ids = state[:, : self._num_saved_ids]
        saved_inputs = state[:, self._num_saved_ids : self._state_size]

        eos_token_id = self._table.eos_token_id
        ids = TokenHistory(saved_ids[:, :, None], token_ids[:, None], batch, eos_token_id)
        ngrams = torch.cat([ids.earlier(distance) for distance in range(self._ngram_size)], dim=1)
        values = self._gated_values(x, self._table(ngrams))

        inputs_shape = (len(state), self._num_saved_inputs, self._streams_width)
        inputs = TokenHistory(
            saved_inputs.view(inputs_shape), self._convolution_norm(values), batch, 0
        )
        convolved = torch.zeros_like(values, dtype=torch.float32)
        for index, tap in enumerate(self._taps):
            convolved.addcmul_(inputs.earlier(index * self._ngram_size), tap)

        saved_ids.copy_(ids.to_save())
        saved_inputs.copy_(inputs.to_save())
        cells[batch.tables[:, columns], slots] = state.view(-1, num_cells, cell_values)
        return x.add_(functional.silu(convolved).add_(values))

    def _gated_values(self, streams: Tensor, embeddings: Tensor) -> Tensor:
        """Return the embedding's value for each stream, gated by how well its key fits that."""
        products = self._key_norm(self._key(embeddings)).mul_(self._query_norm(streams))
        scores = products.view(len(streams), -1, self._width).sum(2) / math.sqrt(self._width)
        gates = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid()
        return (gates[:, :, None] * self._value(embeddings)[:, None]).flatten(1)

"""The gated short convolution, which mixes each token with the few before it.

Those tokens' inputs are a sequence's recurrent state. The scheduler thread runs it, as does each
other rank.
"""

from typing import Any

import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear, shard_indices
from engine._models.layers.recurrent import RecurrentType, even_shard
from engine._ops.operands import Batch, StateCache
from engine._ops.paging import StateSpec


class ShortConvolution:
    """A convolution with its gates and projections. Each rank has an equal share of channels."""

    type = RecurrentType()

    def __init__(self, weights: Weights, config: Any) -> None:
        ops = weights.ops
        width = config.hidden_size
        num_taps = config.conv_L_cache
        if num_taps < 2:
            raise StartupError(f"model: a conv_L_cache of {num_taps} is not supported")
        if width % ops.ranks.size:
            message = f"it must divide the {width} channels of the convolutions"
            raise StartupError(f"tensor_parallel_size: {message}")

        self._kernels = ops.kernels
        self.cache_spec = StateSpec(heads=1, values=(num_taps - 1) * width // ops.ranks.size)
        shard = even_shard(ops.ranks, width)
        rows = shard_indices([(width, shard)] * 3)
        self._input = Linear(weights, {"in_proj": 3 * width}, width, order=rows)
        self._output = Linear(weights, {"out_proj": width}, width, columns=shard)

        taps = weights.take("conv.weight", width, 1, num_taps)[shard, 0].T
        bias = weights.take("conv.bias", width) if config.conv_bias else torch.zeros(width)
        self._taps = ops.place(taps, full_precision=True)
        self._bias = ops.place(bias[shard], full_precision=True)

    def __call__(
        self, x: Tensor, batch: Batch, cache: StateCache, add_to: Tensor | None = None
    ) -> Tensor:
        """Advance each sequence's state, and return the layer's output plus `add_to`."""
        inputs = self._input(x)
        mixed = self._kernels.gated_convolution(inputs, cache, batch, self._taps, self._bias)
        return self._output(mixed, add_to)

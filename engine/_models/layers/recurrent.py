"""The gated delta rule, which keeps one state for a sequence in place of keys and values."""

from typing import Any

import msgspec
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.step import Step
from engine._ops.operands import Batch, DeltaWeights, StateCache
from engine._ops.paging import StateSpec


class RecurrentType(msgspec.Struct, frozen=True):
    def batch(self, step: Step[Tensor]) -> Batch:
        no_rope = step.positions.new_empty(len(step.positions), 0)
        return Batch(step.positions, step.sequences, step.state_tables, no_rope, no_rope)


class Recurrent:
    type = RecurrentType()

    def __init__(self, weights: Weights, config: Any) -> None:
        width, taps = config.hidden_size, config.linear_conv_kernel_dim
        key_heads, key_dim = config.linear_num_key_heads, config.linear_key_head_dim
        heads, dim = config.linear_num_value_heads, config.linear_value_head_dim
        channels, ops = 2 * key_heads * key_dim + heads * dim, weights.ops
        self._ops = ops
        self.cache_spec = StateSpec(heads, key_dim * dim + (taps - 1) * (2 * key_dim + dim))
        self._input = Linear(weights, {"in_proj_qkv": channels, "in_proj_z": heads * dim}, width)
        gates = {"in_proj_b": heads, "in_proj_a": heads}
        self._gates = Linear(weights, gates, width, quantise=False)
        self._output = Linear(weights, {"out_proj": width}, heads * dim)
        self._weights = DeltaWeights(
            ops.place(weights.take("conv1d.weight", channels, 1, taps)[:, 0].T, wide=True),
            -weights.place("A_log", heads, wide=True).exp(),
            weights.place("dt_bias", heads, wide=True),
            weights.place("norm.weight", dim, wide=True),
            config.rms_norm_eps,
            key_heads,
            key_dim,
        )

    def __call__(
        self, x: Tensor, batch: Batch, cache: StateCache, add_to: Tensor | None = None
    ) -> Tensor:
        mixed = self._ops.delta(self._input(x), self._gates(x), cache, batch, self._weights)
        return self._output(mixed, add_to)

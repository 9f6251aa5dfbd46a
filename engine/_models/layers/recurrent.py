"""The gated delta rule, which keeps one state for a sequence in place of keys and values."""

from typing import Any

import msgspec
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear, positions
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
        keys, values, ops = key_heads * key_dim, heads * dim, weights.ops
        rank, ranks, channels = ops.ranks.rank, ops.ranks.size, 2 * keys + values
        if key_heads % ranks:
            message = f"it must divide the {key_heads} key heads of the recurrent layers"
            raise StartupError(f"tensor_parallel_size: {message}")

        def share(size: int) -> tuple[int, slice]:
            return size, slice(size // ranks * rank, size // ranks * (rank + 1))

        self._kernels = ops.kernels
        self.cache_spec = StateSpec(
            heads // ranks, key_dim * dim + (taps - 1) * (2 * key_dim + dim)
        )
        mixed, (_, own) = list(map(share, (keys, keys, values))), share(heads)
        inputs = {"in_proj_qkv": channels, "in_proj_z": values}
        self._input = Linear(weights, inputs, width, order=positions(*mixed, share(values)))
        gates, order = {"in_proj_b": heads, "in_proj_a": heads}, positions(*[share(heads)] * 2)
        self._gates = Linear(weights, gates, width, order=order, quantise=False)
        self._output = Linear(weights, {"out_proj": width}, values, columns=share(values)[1])
        convolution = weights.take("conv1d.weight", channels, 1, taps)[positions(*mixed), 0]
        self._weights = DeltaWeights(
            ops.place(convolution.T, full_precision=True),
            -ops.place(weights.take("A_log", heads)[own], full_precision=True).exp(),
            ops.place(weights.take("dt_bias", heads)[own], full_precision=True),
            weights.place("norm.weight", dim, full_precision=True),
            config.rms_norm_eps,
            key_heads // ranks,
            key_dim,
        )

    def __call__(
        self, x: Tensor, batch: Batch, cache: StateCache, add_to: Tensor | None = None
    ) -> Tensor:
        mixed = self._kernels.delta(self._input(x), self._gates(x), cache, batch, self._weights)
        return self._output(mixed, add_to)

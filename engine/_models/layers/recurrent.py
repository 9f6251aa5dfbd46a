"""The gated delta rule, which keeps one state for a sequence in place of keys and values.

The scheduler thread runs it, as does each other rank.
"""

from typing import Any

import msgspec
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear, shard_indices
from engine._models.step import Step
from engine._ops.operands import Batch, DeltaWeights, StateCache
from engine._ops.paging import StateSpec
from engine._ops.ranks import Ranks

_OPEN_GATE = 32.0  # In fp32 this is its own SiLU, and dividing by it is exact.


class RecurrentType(msgspec.Struct, frozen=True):
    """The counterpart of `AttentionType` for recurrent layers, which are all of one type."""

    def batch(self, step: Step[Tensor]) -> Batch:
        """Return the metadata of a step, with the tables of recurrent states and without RoPE."""
        no_rope = step.positions.new_empty(len(step.positions), 0)
        return Batch(
            positions=step.positions,
            sequences=step.sequences,
            tables=step.state_tables,
            cos=no_rope,
            sin=no_rope,
        )


def even_shard(ranks: Ranks, size: int) -> slice:
    """Return this rank's equal share, so that all ranks lay out their states alike."""
    shard_size = size // ranks.size
    return slice(shard_size * ranks.rank, shard_size * (ranks.rank + 1))


class Recurrent:
    """A gated delta rule layer with its projections. Each rank has an equal share of the heads."""

    type = RecurrentType()

    def __init__(self, weights: Weights, config: Any) -> None:
        ops = weights.ops
        width = config.hidden_size
        num_taps = config.linear_conv_kernel_dim
        num_key_heads = config.linear_num_key_heads
        num_heads = config.linear_num_value_heads
        key_dim = config.linear_key_head_dim
        value_dim = config.linear_value_head_dim
        key_width = num_key_heads * key_dim
        value_width = num_heads * value_dim
        qkv_width = 2 * key_width + value_width
        if num_key_heads % ops.ranks.size:
            message = f"it must divide the {num_key_heads} key heads of the recurrent layers"
            raise StartupError(f"tensor_parallel_size: {message}")

        self._kernels = ops.kernels
        # A head caches its matrix, and the convolution's earlier inputs for its q, k and v.
        values_per_head = key_dim * value_dim + (num_taps - 1) * (2 * key_dim + value_dim)
        self.cache_spec = StateSpec(num_heads // ops.ranks.size, values_per_head)

        head_shard = even_shard(ops.ranks, num_heads)
        key_shard = even_shard(ops.ranks, key_width)
        value_shard = even_shard(ops.ranks, value_width)
        qkv_sections = [(key_width, key_shard), (key_width, key_shard), (value_width, value_shard)]
        self._input = Linear(
            weights,
            {"in_proj_qkv": qkv_width, "in_proj_z": value_width},
            width,
            order=shard_indices([*qkv_sections, (value_width, value_shard)]),
        )
        self._gates = Linear(
            weights,
            {"in_proj_b": num_heads, "in_proj_a": num_heads},
            width,
            order=shard_indices([(num_heads, head_shard), (num_heads, head_shard)]),
            quantise=False,
        )
        self._output = Linear(weights, {"out_proj": width}, value_width, columns=value_shard)

        convolution = weights.take("conv1d.weight", qkv_width, 1, num_taps)
        taps = convolution[shard_indices(qkv_sections), 0].T
        log_rates = weights.take("A_log", num_heads)[head_shard]
        gate_biases = weights.take("dt_bias", num_heads)[head_shard]
        self._weights = DeltaWeights(
            taps=ops.place(taps, full_precision=True),
            rates=-ops.place(log_rates, full_precision=True).exp(),
            biases=ops.place(gate_biases, full_precision=True),
            norm=weights.place("norm.weight", value_dim, full_precision=True),
            eps=config.rms_norm_eps,
            key_heads=num_key_heads // ops.ranks.size,
            key_dim=key_dim,
        )

    def __call__(
        self, x: Tensor, batch: Batch, cache: StateCache, add_to: Tensor | None = None
    ) -> Tensor:
        """Advance each sequence's state, and return the layer's output plus `add_to`."""
        mixed = self._kernels.delta(self._input(x), self._gates(x), cache, batch, self._weights)
        return self._output(mixed, add_to)


class SigmoidGatedRecurrent(Recurrent):
    """A recurrent layer whose output gate is a sigmoid, and not a SiLU. It computes with torch.

    The kernel gets a constant in place of the gates, and the norm's weight is divided by that.
    """

    def __init__(self, weights: Weights, config: Any) -> None:
        super().__init__(weights, config)
        self._weights.norm.div_(_OPEN_GATE)

    def __call__(
        self, x: Tensor, batch: Batch, cache: StateCache, add_to: Tensor | None = None
    ) -> Tensor:
        """Advance each sequence's state, and return the layer's output plus `add_to`."""
        inputs = self._input(x)
        output_gates = inputs[:, self._weights.taps.shape[1] :]
        factors = output_gates.sigmoid()
        output_gates.fill_(_OPEN_GATE)
        mixed = self._kernels.delta(inputs, self._gates(x), cache, batch, self._weights)
        return self._output(mixed.mul_(factors), add_to)

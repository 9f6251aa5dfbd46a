"""Gated feed-forward layers, dense or as a mixture of experts.

The scheduler thread runs them, as does each other rank.
"""

from typing import Protocol

from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear, shard_indices
from engine._models.quantised import read_stack, stack_is_transposed
from engine._ops.operands import ExpertWeights, Weight
from engine._ops.quantised_matrix import Matrix, columns_of, join, rows_of


class FeedForward(Protocol):
    """The part of a layer that works on each token by itself."""

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor:
        """Return its output plus `add_to`."""


def _is_gelu(activation: str) -> bool:
    """Return whether the activation is GELU and not SiLU. Raise `StartupError` for any other."""
    if activation not in ("silu", "gelu_pytorch_tanh"):
        raise StartupError(f"model: the activation {activation!r} is not supported")
    return activation != "silu"


def _gate_up_rows(inner_width: int, shard: slice) -> Tensor:
    """Return the rows of a fused gate and up projection that belong to a shard."""
    return shard_indices([(inner_width, shard), (inner_width, shard)])


class Mlp:
    """A dense gated MLP. With `fused`, the checkpoint has one module for its gate and its up.

    `names` are those of the gate, up and down projections in the checkpoint.
    """

    def __init__(
        self,
        weights: Weights,
        width: int,
        inner_width: int,
        activation: str,
        fused: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        gate_name, up_name, down_name = names
        self._kernels = weights.ops.kernels
        self._gelu = _is_gelu(activation)
        shard = weights.ops.ranks.shard(inner_width)
        self._gate_up = Linear(
            weights,
            {gate_name: inner_width, up_name: inner_width},
            width,
            order=_gate_up_rows(inner_width, shard),
            stored_as="gate_up_proj" if fused else None,
        )
        self._down = Linear(weights, {down_name: width}, inner_width, columns=shard)

    def __call__(
        self, x: Tensor, add_to: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        """Return the output plus `add_to`. The sigmoid of `gate`, [rows, 1], weighs each row."""
        inner = self._kernels.swiglu(self._gate_up(x), self._gelu)
        if gate is not None:
            inner = self._kernels.multiply(inner, gate, True)  # The flag asks for the sigmoid.
        return self._down(inner, add_to)


class Experts:
    """A mixture of `count` MLPs, of which each token takes the `top` that score highest.

    Each rank has a shard of every expert. `ExpertWeights` explains the options.
    """

    def __init__(
        self,
        weights: Weights,
        count: int,
        top: int,
        width: int,
        inner_width: int,
        activation: str,
        weighs_inputs: bool = False,
        scales: Tensor | None = None,
        softmax_over_all: bool = False,
    ) -> None:
        self._kernels = weights.ops.kernels
        self._ranks = weights.ops.ranks
        if "gate_up_proj" in weights or "gate_up_proj_packed" in weights:
            gate_up, down = _load_stacked_experts(weights, count, width, inner_width)
        else:
            gate_up, down = _load_separate_experts(weights, count, width, inner_width)
        self._weights = ExpertWeights(
            gate_up=gate_up,
            down=down,
            top=top,
            gelu=_is_gelu(activation),
            weighs_inputs=weighs_inputs,
            scales=scales,
            softmax_over_all=softmax_over_all,
        )

    def __call__(self, x: Tensor, scores: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Return the experts' output plus `add_to`, for the router's `scores` of [rows, count].

        The result need not be `add_to` itself.
        """
        if self._ranks.rank:
            add_to = None  # Only rank 0 adds the residual, so that the sum has it once.
        y = self._kernels.experts(x, scores, self._weights, add_to)
        return self._kernels.all_reduce(y) if self._ranks.size > 1 else y


def _load_stacked_experts(
    weights: Weights, num_experts: int, width: int, inner_width: int
) -> tuple[Weight, Weight]:
    """Return the packed `gate_up` and `down` of a checkpoint with all experts in two tensors."""
    ops = weights.ops
    scheme = weights.checkpoint.scheme
    shard = ops.ranks.shard(inner_width)
    is_transposed = stack_is_transposed(weights, width, inner_width)

    def take_stack(name: str, num_outputs: int, num_inputs: int) -> Matrix:
        shape = (num_experts, num_outputs, num_inputs)
        return read_stack(weights, scheme, name, ops.device, shape, is_transposed)

    gate_up = take_stack("gate_up_proj", 2 * inner_width, width)
    if ops.ranks.size > 1:
        gate_up = rows_of(gate_up, _gate_up_rows(inner_width, shard))
    packed_gate_up = ops.packer.pack(weights.maybe_quantise(gate_up), int8=weights.int8)
    down = weights.maybe_quantise(take_stack("down_proj", width, inner_width))
    down = columns_of(down, shard)
    return packed_gate_up, ops.packer.pack(down, int8=weights.int8)


def _load_separate_experts(
    weights: Weights, num_experts: int, width: int, inner_width: int
) -> tuple[Weight, Weight]:
    """Return the packed `gate_up` and `down` of a checkpoint that has a module for each expert."""
    packer = weights.ops.packer
    shard = weights.ops.ranks.shard(inner_width)
    experts = range(num_experts)
    is_index_last = "gate_proj.0.weight_scale" in weights  # ModelOpt names Qwen3-VL's experts so.

    def module(expert: int, name: str) -> Weights:
        return weights / (f"{name}.{expert}" if is_index_last else f"{expert}.{name}")

    def take_gate_up(expert: int) -> Matrix:
        gate = rows_of(module(expert, "gate_proj").matrix(inner_width, width), shard)
        up = rows_of(module(expert, "up_proj").matrix(inner_width, width), shard)
        return weights.maybe_quantise(join([gate, up]))

    def take_down(expert: int) -> Matrix:
        down = module(expert, "down_proj").matrix(width, inner_width)
        return columns_of(weights.maybe_quantise(down), shard)

    gate_up = join([take_gate_up(expert) for expert in experts], experts=True)
    packed_gate_up = packer.pack(gate_up, int8=weights.int8)
    del gate_up  # The down projections may need its memory.
    down = join([take_down(expert) for expert in experts], experts=True)
    return packed_gate_up, packer.pack(down, int8=weights.int8)

"""Launches the routed experts, with no sort, and with grids that depend on the token count alone.

A choice is one of a token's `top` experts, and has the number `row * top + place`. The router
lists each expert's choices, two grouped matmuls give each choice a row of output, and a last kernel
sums each token's rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine._ops.cuda import experts_kernels as kernels
from engine._ops.cuda import rowwise
from engine._ops.cuda.quantised_matmul import weight_arguments
from engine._ops.operands import ExpertWeights, Weight


class _Routes(NamedTuple):
    """The choices that go to each expert. Expert `e` has `members[e, : counts[e]]`."""

    counts: Tensor  # int32 [experts, padded to a power of two]
    members: Tensor  # int32 [experts, tokens]


def experts(
    x: Tensor, scores: Tensor, weights: ExpertWeights, add_to: Tensor | None, capability: int
) -> Tensor:
    """Compute `Kernels.experts`."""
    num_rows, num_experts = scores.shape
    counts = x.new_zeros(next_power_of_2(num_experts), dtype=torch.int32)
    routes = _Routes(counts, members=counts.new_empty(num_experts, num_rows))
    input_factors = x.new_empty(num_rows * weights.top, dtype=torch.float32)
    output_factors = x.new_empty(num_rows * weights.top, dtype=torch.float32)
    kernels.route[num_rows,](
        counts=routes.counts,
        members=routes.members,
        input_factors=input_factors,
        output_factors=output_factors,
        scores=scores,
        # Without `SCALED` the kernel reads no scales, so any tensor stands in.
        scales=output_factors if weights.scales is None else weights.scales,
        rows=num_rows,
        EXPERTS=num_experts,
        PADDED_EXPERTS=len(counts),
        TOP=weights.top,
        PADDED_TOP=next_power_of_2(weights.top),
        WEIGHS_INPUTS=weights.weighs_inputs,
        SCALED=weights.scales is not None,
        SOFTMAX_OVER_ALL=weights.softmax_over_all,
        num_warps=1,
    )

    # Each result replaces the one before, so that its memory is freed at once.
    hidden = _grouped_matmul(x, weights.gate_up, input_factors, routes, capability)
    hidden = rowwise.swiglu(hidden, weights.gelu)
    by_choice = _grouped_matmul(hidden, weights.down, output_factors, routes, capability)
    out = torch.empty_like(x) if add_to is None else add_to
    rowwise.sum_parts(out, by_choice, weights.top, accumulate=add_to is not None)
    return out


def _grouped_matmul(
    x: Tensor, weight: Weight, factors: Tensor, routes: _Routes, capability: int
) -> Tensor:
    """Return, for each choice, its row of `x` times its expert's matrix, times its factor."""
    num_experts, num_tokens = routes.members.shape
    num_choices = len(factors)
    # In 16 bits, these two shapes were the fastest on an H200.
    tile_choices = 16 if num_choices <= 16 * num_experts else 64
    tile_outputs = 128 if x.itemsize == 2 else 64
    num_stages = 3 if x.itemsize == 2 else 2
    # Each expert has at most one tile that is not full.
    max_tiles = min(num_choices, num_choices // tile_choices + num_experts)
    out = x.new_empty(num_choices, weight.outputs)
    kernels.grouped_matmul[max_tiles, cdiv(weight.outputs, tile_outputs)](
        out=out,
        x=x,
        factors=factors,
        counts=routes.counts,
        members=routes.members,
        rows=num_tokens,
        **weight_arguments(weight, capability),
        PADDED_EXPERTS=len(routes.counts),
        SHARED_BY=num_choices // len(x),
        M=tile_choices,
        N=tile_outputs,
        K=64,
        num_warps=4,
        num_stages=num_stages,
    )
    return out

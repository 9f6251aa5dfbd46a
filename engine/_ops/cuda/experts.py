"""Routed experts with no sort, and launches whose grids depend on the number of tokens alone."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine._ops.cuda import experts_kernels as kernels
from engine._ops.cuda.products import operands
from engine._ops.operands import ExpertWeights, Weight


class _Routes(NamedTuple):
    counts: Tensor  # int32 [experts, padded to a power of two]
    members: Tensor  # int32 [experts, tokens]: the first `count` of a row are that expert's choices


def _product(
    x: Tensor, weight: Weight, factors: Tensor, routes: _Routes, capability: int
) -> Tensor:
    """For each choice, its row of `x` through its expert's matrix, times its factor."""
    (count, rows), choices = routes.members.shape, len(factors)
    # In 16 bits, these two were the fastest shapes on an H200.
    m = 16 if choices <= 16 * count else 64
    n, stages = (128, 3) if x.itemsize == 2 else (64, 2)
    out = x.new_empty(choices, weight.outputs)
    sizes = (*operands(weight, capability), len(routes.counts), choices // len(x), m, n, 64)
    kernels.product[min(choices, choices // m + count), cdiv(weight.outputs, n)](
        out, x, factors, *routes, rows, *sizes, num_warps=4, num_stages=stages
    )
    return out


def experts(
    x: Tensor,
    scores: Tensor,
    weights: ExpertWeights,
    add_to: Tensor | None,
    swiglu: Callable[[Tensor, bool], Tensor],
    capability: int,
) -> Tensor:
    (rows, count), width, top = scores.shape, x.shape[1], weights.top
    counts = x.new_zeros(next_power_of_2(count), dtype=torch.int32)
    routes = _Routes(counts, counts.new_empty(count, rows))
    before, after = (x.new_empty(rows * top, dtype=torch.float32) for _ in range(2))
    scales = after if weights.scales is None else weights.scales
    sizes = (rows, count, len(counts), top, next_power_of_2(top))
    options = (weights.weighs_inputs, weights.scales is not None)
    kernels.route[rows,](*routes, before, after, scores, scales, *sizes, *options, num_warps=1)

    inner = swiglu(_product(x, weights.gate_up, before, routes, capability), weights.gelu)
    parts = _product(inner, weights.down, after, routes, capability)
    out = torch.empty_like(x) if add_to is None else add_to
    kernels.join[rows, cdiv(width, 1024)](out, parts, width, top, 1024, add_to is not None)
    return out

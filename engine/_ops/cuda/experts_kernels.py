"""Triton kernels for routed experts. A choice is one of a token's experts: `row * TOP + place`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from engine._ops.cuda.quantised_kernels import quantised_dot


@triton.jit(do_not_specialize=["rows"])
def route(
    counts: tensor,
    members: tensor,
    input_factors: tensor,
    output_factors: tensor,
    scores: tensor,
    scales: tensor,
    rows: int,
    EXPERTS: constexpr,
    PADDED_EXPERTS: constexpr,
    TOP: constexpr,
    PADDED_TOP: constexpr,
    WEIGHS_INPUTS: constexpr,
    SCALED: constexpr,
    SOFTMAX_OVER_ALL: constexpr,
) -> None:
    """Add one token's choices to their experts' `members`, and store the choices' factors.

    The tokens arrive in any order, which changes no result.
    """
    row = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    places = tl.arange(0, PADDED_TOP)
    scores += row * EXPERTS
    remaining = tl.load(scores + experts, experts < EXPERTS, 0).to(tl.float32)
    # Even if the scores are NaN or -inf, `TOP` different experts that exist are chosen.
    remaining = tl.where(remaining == remaining, tl.maximum(remaining, -3e38), float("inf"))
    remaining = tl.where(experts < EXPERTS, remaining, -float("inf"))
    chosen = tl.zeros([PADDED_TOP], tl.int32)
    in_bounds = places < TOP
    for place in range(TOP):
        expert = tl.argmax(remaining, 0)
        chosen = tl.where(places == place, expert, chosen)
        remaining = tl.where(experts == expert, -float("inf"), remaining)

    top_scores = tl.where(in_bounds, tl.load(scores + chosen).to(tl.float32), -float("inf"))
    input_factor = tl.full([PADDED_TOP], 1, tl.float32)
    output_factor = input_factor
    if WEIGHS_INPUTS:
        input_factor = tl.sigmoid(top_scores)
    else:
        output_factor = tl.exp(top_scores - tl.max(top_scores))
        total = tl.sum(output_factor)
        if SOFTMAX_OVER_ALL:
            total += tl.sum(tl.exp(remaining - tl.max(top_scores)))
        output_factor /= total
    if SCALED:
        output_factor *= tl.load(scales + chosen)
    choices = row * TOP + places
    tl.store(input_factors + choices, input_factor, in_bounds)
    tl.store(output_factors + choices, output_factor, in_bounds)
    slots = tl.atomic_add(counts + chosen, 1, in_bounds, sem="relaxed")
    tl.store(members + chosen * rows + slots, choices, in_bounds)


@triton.jit(do_not_specialize=["rows"])
def grouped_matmul(
    out: tensor,
    x: tensor,
    factors: tensor,
    counts: tensor,
    members: tensor,
    rows: int,
    weights: tensor,
    scales: tensor,
    zeros: tensor,
    microscales: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    BITS: constexpr,
    FLOAT: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    NATIVE: constexpr,
    PADDED_EXPERTS: constexpr,
    SHARED_BY: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    """Compute `N` outputs of `M` choices of one expert. A row of `x` serves `SHARED_BY` choices.

    The tiles are numbered expert by expert. For example, with counts of 20, 0 and 5 and an `M` of
    16, tiles 0 and 1 are expert 0's, tile 2 is expert 2's, and any later program does nothing.

    The weights are the left operand, so that a single token still fills the tensor cores.
    """
    tile = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    tile_counts = tl.cdiv(tl.load(counts + experts), M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert == PADDED_EXPERTS:
        return
    first_tile = tl.sum(tl.where(is_earlier, tile_counts, 0))
    slots = (tile - first_tile) * M + tl.arange(0, M)
    is_choice = slots < tl.load(counts + expert)
    choices = tl.load(members + expert * rows + slots, is_choice, 0).to(tl.int64)

    n = tl.program_id(1) * N + tl.arange(0, N)
    k = tl.arange(0, K)
    clamped_n = n if OUTPUTS % N == 0 else tl.minimum(n, OUTPUTS - 1)
    if BITS:
        total = quantised_dot(
            x + choices // SHARED_BY * INPUTS, weights, scales, zeros, microscales,
            expert, clamped_n, 0, OUTPUTS, INPUTS, BITS, FLOAT, GROUP, GROUPS, NATIVE, 1,
        )  # fmt: skip
    else:
        expert_start = expert.to(tl.int64) * (OUTPUTS * INPUTS)
        weights += expert_start + clamped_n[:, None] * INPUTS + k[None, :]
        x += (choices // SHARED_BY * INPUTS)[None, :] + k[:, None]
        total = tl.zeros([N, M], tl.float32)
        for start in range(0, INPUTS, K):
            if INPUTS % K == 0:
                left = tl.load(weights + start)
                right = tl.load(x + start)
            else:
                is_input = start + k < INPUTS
                left = tl.load(weights + start, is_input[None, :], 0)
                right = tl.load(x + start, is_input[:, None], 0)
            total = tl.dot(left, right, total, input_precision="ieee")
    total *= tl.load(factors + choices)[None, :]
    in_bounds = is_choice[None, :] & (n < OUTPUTS)[:, None]
    tl.store(out + choices[None, :] * OUTPUTS + n[:, None], total, in_bounds)

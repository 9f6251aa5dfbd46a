"""Triton kernels for routed experts. A choice is one of a token's experts: `row * TOP + place`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from engine._ops.cuda.narrow_kernels import narrow_dot


@triton.jit(do_not_specialize=["rows"])
def route(
    counts: tensor,
    members: tensor,
    before: tensor,
    after: tensor,
    scores: tensor,
    scales: tensor,
    rows: int,
    EXPERTS: constexpr,
    PADDED_EXPERTS: constexpr,
    TOP: constexpr,
    PADDED_TOP: constexpr,
    WEIGHS_INPUTS: constexpr,
    SCALED: constexpr,
) -> None:
    """Adds one token's choices to their experts' `members`, with the factors of their inputs and
    outputs. They arrive in any order, which changes no result."""
    row, experts, places = tl.program_id(0), tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_TOP)
    scores += row * EXPERTS
    left = tl.load(scores + experts, experts < EXPERTS, 0).to(tl.float32)
    # Whatever the scores are, `TOP` different experts that exist are chosen.
    left = tl.where(left == left, tl.maximum(left, -3e38), float("inf"))
    left = tl.where(experts < EXPERTS, left, -float("inf"))
    chosen, live = tl.zeros([PADDED_TOP], tl.int32), places < TOP
    for place in range(TOP):
        expert = tl.argmax(left, 0)
        chosen = tl.where(places == place, expert, chosen)
        left = tl.where(experts == expert, -float("inf"), left)

    best = tl.where(live, tl.load(scores + chosen).to(tl.float32), -float("inf"))
    of_inputs = tl.full([PADDED_TOP], 1, tl.float32)
    of_outputs = of_inputs
    if WEIGHS_INPUTS:
        of_inputs = tl.sigmoid(best)
    else:
        of_outputs = tl.exp(best - tl.max(best))
        of_outputs /= tl.sum(of_outputs)
    if SCALED:
        of_outputs *= tl.load(scales + chosen)
    choices = row * TOP + places
    tl.store(before + choices, of_inputs, live)
    tl.store(after + choices, of_outputs, live)
    ranks = tl.atomic_add(counts + chosen, 1, live, sem="relaxed")
    tl.store(members + chosen * rows + ranks, choices, live)


@triton.jit(do_not_specialize=["rows"])
def product(
    out: tensor,
    x: tensor,
    factors: tensor,
    counts: tensor,
    members: tensor,
    rows: int,
    weights: tensor,
    scales: tensor,
    zeros: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    BITS: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    NATIVE: constexpr,
    PADDED_EXPERTS: constexpr,
    SHARED_BY: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    """`N` outputs of `M` choices of one expert. A row of `x` serves `SHARED_BY` choices.

    The weights are the left operand, so that a single token still fills the tensor cores.
    """
    tile, experts = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + experts), M)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert == PADDED_EXPERTS:
        return
    ranks = (tile - tl.sum(tl.where(earlier, tiles, 0))) * M + tl.arange(0, M)
    live = ranks < tl.load(counts + expert)
    choices = tl.load(members + expert * rows + ranks, live, 0).to(tl.int64)

    n, k = tl.program_id(1) * N + tl.arange(0, N), tl.arange(0, K)
    read = n if OUTPUTS % N == 0 else tl.minimum(n, OUTPUTS - 1)
    if BITS:
        total = narrow_dot(
            x + choices // SHARED_BY * INPUTS, weights, scales, zeros, expert, read, 0,
            OUTPUTS, INPUTS, BITS, GROUP, GROUPS, NATIVE, 1,
        )  # fmt: skip
    else:
        weights += expert.to(tl.int64) * (OUTPUTS * INPUTS) + read[:, None] * INPUTS + k[None, :]
        x += (choices // SHARED_BY * INPUTS)[None, :] + k[:, None]
        total = tl.zeros([N, M], tl.float32)
        for start in range(0, INPUTS, K):
            if INPUTS % K == 0:
                left, right = tl.load(weights + start), tl.load(x + start)
            else:
                inside = start + k < INPUTS
                left = tl.load(weights + start, inside[None, :], 0)
                right = tl.load(x + start, inside[:, None], 0)
            total = tl.dot(left, right, total, input_precision="ieee")
    total *= tl.load(factors + choices)[None, :]
    stored = live[None, :] & (n < OUTPUTS)[:, None]
    tl.store(out + choices[None, :] * OUTPUTS + n[:, None], total, stored)


@triton.jit
def join(
    out: tensor, parts: tensor, WIDTH: constexpr, TOP: constexpr, STEP: constexpr, ADDS: constexpr
) -> None:
    """The sum of one token's choices."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    inside, total = columns < WIDTH, tl.zeros([STEP], tl.float32)
    for place in tl.static_range(TOP):
        total += tl.load(parts + (row * TOP + place) * WIDTH + columns, inside, 0)
    if ADDS:
        total += tl.load(out + row * WIDTH + columns, inside, 0)
    tl.store(out + row * WIDTH + columns, total, inside)

"""Sampling without a sort of the vocabulary, in kernels that never wait for the host.

The logits are cut into chunks. The k best lie within the k chunks whose maxima are best, and a
draw finds its chunk first and then its token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from engine._ops.sampling import Adjustments, Knob

CHUNK, AT_ONCE = constexpr(128), constexpr(16)  # tokens in a chunk, and chunks in a program
BEST = constexpr(64)  # the largest top-k that needs no search of the whole row
STRIDE = constexpr(8192)  # tokens in one turn of such a search
KNOBS = constexpr(len(Knob))
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, RANDOM, SLOT, MASK = (
    constexpr(int(knob)) for knob in Knob
)


@triton.jit
def adjust(
    scores: tensor,
    tops: tensor,
    knobs: tensor,
    CHUNKS: constexpr,
    logits: tensor,
    counts: tensor,
    biases: tensor,
    masks: tensor,
    SIZE: constexpr,
) -> None:
    """Applies biases, penalties and the mask, and finds each chunk's maximum."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    token = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    inside, knobs = token < SIZE, knobs + row * KNOBS
    x = tl.load(logits + row * SIZE + token, inside, 0).to(tl.float32)
    slot, mask = tl.load(knobs + SLOT).to(tl.int64), tl.load(knobs + MASK).to(tl.int64)
    if slot >= 0:
        x += tl.load(biases + slot * SIZE + token, inside, 0)
        count = tl.load(counts + slot * SIZE + token, inside, 0)
        repetition, said = tl.load(knobs + REPETITION), (count // 2).to(tl.float32)
        x = tl.where(count == 0, x, tl.where(x > 0, x / repetition, x * repetition))
        x -= tl.where(said > 0, tl.load(knobs + PRESENCE) + tl.load(knobs + FREQUENCY) * said, 0)
    if mask >= 0:
        bits = tl.load(masks + mask * tl.cdiv(SIZE, 32) * 4 + token // 8, inside, 0).to(tl.int32)
        inside &= (bits >> (token % 8)) & 1 == 1
    x = tl.where(x == x, x, float("inf"))  # a maximum would pass over a NaN
    x = tl.where(inside, x, -float("inf"))
    tl.store(scores + row * CHUNKS * CHUNK + token, x, (chunk < CHUNKS)[:, None])
    tl.store(tops + row * CHUNKS + chunk, tl.max(x, 1), chunk < CHUNKS)


@triton.jit
def _weights(x: tensor, top: tensor, knobs: tensor, floor: tensor) -> tensor:
    """The best token weighs 1, and those below the floor nothing."""
    weights = tl.exp((x - top) / tl.load(knobs + TEMPERATURE))
    return tl.where(weights >= floor, weights, 0)


@triton.jit
def _kept(
    scores: tensor, length: tensor, top: tensor, knobs: tensor, floor: tensor, COUNT: constexpr
) -> tensor:
    """The weight, or the number, of the tokens that reach the floor."""
    sums = tl.zeros([STRIDE], tl.float32)
    for start in range(0, length, STRIDE):
        at = start + tl.arange(0, STRIDE)
        weights = _weights(tl.load(scores + at, at < length, -float("inf")), top, knobs, floor)
        sums += (weights > 0).to(tl.float32) if COUNT else weights
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    scores: tensor,
    length: tensor,
    top: tensor,
    knobs: tensor,
    least: tensor,
    goal: tensor,
    COUNT: constexpr,
) -> tensor:
    """That still keeps `goal`. Floats from 0 to 1 are ordered as their 30 bits, set one by one."""
    bits = tl.full([], 0, tl.int32)
    for place in range(30):
        trial = bits | (1 << (29 - place))
        floor = tl.maximum(trial.to(tl.float32, bitcast=True), least)
        keeps = _kept(scores, length, top, knobs, floor, COUNT) >= goal
        bits = tl.where(keeps & (floor <= 1), trial, bits)
    return tl.maximum(bits.to(tl.float32, bitcast=True), least)


@triton.jit
def cut(
    scores: tensor, floors: tensor, knobs: tensor, CHUNKS: constexpr, best: tensor, SIZE: constexpr
) -> None:
    """The least weight that top-k, top-p and min-p leave in one row."""
    row = tl.program_id(0).to(tl.int64)
    scores, best, knobs = scores + row * CHUNKS * CHUNK, best + row * BEST, knobs + row * KNOBS
    top, top_k, top_p = tl.load(best), tl.load(knobs + TOP_K), tl.load(knobs + TOP_P)
    floor, length = tl.full([], 0, tl.float32), tl.full([], SIZE, tl.int32)
    if top_k <= BEST:
        floor = _weights(tl.load(best + top_k.to(tl.int32) - 1), top, knobs, floor)
        scores, length = best, tl.full([], BEST, tl.int32)
    elif top_k < SIZE:
        floor = _highest_floor(scores, length, top, knobs, floor, top_k, True)
    if top_p < 1:
        goal = top_p * _kept(scores, length, top, knobs, floor, False)
        floor = _highest_floor(scores, length, top, knobs, floor, goal, False)
    tl.store(floors + row, tl.maximum(floor, tl.load(knobs + MIN_P)))


@triton.jit
def weigh(
    scores: tensor, floors: tensor, knobs: tensor, CHUNKS: constexpr, best: tensor, tops: tensor
) -> None:
    """Replaces each chunk's maximum with its weight. Few chunks reach a floor, and are read."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    top, floor, knobs = tl.load(best + row * BEST), tl.load(floors + row), knobs + row * KNOBS
    places, inside = row * CHUNKS + chunk, chunk < CHUNKS
    reaches = _weights(tl.load(tops + places, inside, -float("inf")), top, knobs, floor) > 0
    at = places[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = tl.load(scores + at, reaches[:, None], -float("inf"))
    sums = tl.sum(_weights(x, top, knobs, floor), 1)
    tl.debug_barrier()  # several threads read each maximum
    tl.store(tops + places, sums, inside)


@triton.jit
def _reach(weights: tensor, places: tensor, goal: tensor) -> tuple[tensor, tensor]:
    """The place at which the running sum passes `goal`, and what is left of that there."""
    before = tl.cumsum(weights, 0) - weights
    first = tl.min(tl.where(weights > 0, places, tl.max(places)))
    place = tl.max(tl.where((weights > 0) & (before <= goal), places, first))
    return place, goal - tl.sum(tl.where(places == place, before, 0))


@triton.jit
def draw(
    scores: tensor,
    floors: tensor,
    knobs: tensor,
    CHUNKS: constexpr,
    best: tensor,
    sums: tensor,
    tokens: tensor,
    PADDED: constexpr,
) -> None:
    row, chunks, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED), tl.arange(0, CHUNK)
    top, floor, knobs = tl.load(best + row * BEST), tl.load(floors + row), knobs + row * KNOBS
    weights = tl.load(sums + row * CHUNKS + chunks, chunks < CHUNKS, 0)
    chunk, goal = _reach(weights, chunks, tl.load(knobs + RANDOM) * tl.sum(weights))
    x = tl.load(scores + (row * CHUNKS + chunk) * CHUNK + lanes, chunk < CHUNKS, -float("inf"))
    lane, _ = _reach(_weights(x, top, knobs, floor), lanes, goal)
    found = (tl.abs(top) < float("inf")) & (tl.sum(weights) > 0)
    tl.store(tokens + row, tl.where(found, chunk * CHUNK + lane, -1))


def sample(logits: Tensor, knobs: Tensor, tables: Adjustments) -> Tensor:
    (rows, size), width = logits.shape, CHUNK.value
    chunks = triton.cdiv(size, width)
    scores = logits.new_empty(rows, chunks, width, dtype=torch.float32)
    tops, floors = scores.new_empty(rows, chunks), scores.new_empty(rows)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    grid = (rows, triton.cdiv(chunks, AT_ONCE.value))
    adjust[grid](
        scores, tops, knobs, chunks, logits, tables.counts, tables.biases, tables.masks, size
    )
    good = tops.topk(min(BEST.value, chunks), sorted=False).indices
    best = (
        scores.gather(1, good[..., None].expand(-1, -1, width)).flatten(1).topk(BEST.value).values
    )
    shared = (scores, floors, knobs, chunks, best)
    cut[rows,](*shared, size, num_warps=16)
    weigh[grid](*shared, tops)
    draw[rows,](*shared, tops, tokens, triton.next_power_of_2(chunks))
    return tokens

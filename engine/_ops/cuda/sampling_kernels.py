"""Triton kernels for sampling. `sampling.py` says how they work together.

`scores` is [rows, CHUNKS, CHUNK], `best` has each row's `BEST` highest scores, and `params` has a
row of `SamplingColumn`s for each. A token's weight is its probability divided by the best token's.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from engine._ops.sampling import SamplingColumn

CHUNK = constexpr(128)  # A chunk has this many tokens.
AT_ONCE = constexpr(16)  # A program takes this many chunks.
BEST = constexpr(64)  # This is the largest top-k that needs no search of the whole row.
STRIDE = constexpr(8192)  # One iteration of such a search reads this many tokens.

NUM_PARAMS = constexpr(len(SamplingColumn))
TEMPERATURE = constexpr(SamplingColumn.TEMPERATURE.value)
TOP_K = constexpr(SamplingColumn.TOP_K.value)
TOP_P = constexpr(SamplingColumn.TOP_P.value)
MIN_P = constexpr(SamplingColumn.MIN_P.value)
REPETITION = constexpr(SamplingColumn.REPETITION.value)
PRESENCE = constexpr(SamplingColumn.PRESENCE.value)
FREQUENCY = constexpr(SamplingColumn.FREQUENCY.value)
RANDOM = constexpr(SamplingColumn.RANDOM.value)
SLOT = constexpr(SamplingColumn.ADJUSTMENT_ROW.value)
MASK = constexpr(SamplingColumn.MASK.value)


@triton.jit
def adjust(
    scores: tensor,
    maxima: tensor,
    params: tensor,
    CHUNKS: constexpr,
    logits: tensor,
    counts: tensor,
    biases: tensor,
    masks: tensor,
    SIZE: constexpr,
) -> None:
    """Apply the biases, penalties and mask to some chunks of one row, and find their maxima."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    token = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    is_allowed = token < SIZE
    params = params + row * NUM_PARAMS
    x = tl.load(logits + row * SIZE + token, is_allowed, 0).to(tl.float32)
    slot = tl.load(params + SLOT).to(tl.int64)
    mask = tl.load(params + MASK).to(tl.int64)
    if slot >= 0:
        x += tl.load(biases + slot * SIZE + token, is_allowed, 0)
        count = tl.load(counts + slot * SIZE + token, is_allowed, 0)
        repetition = tl.load(params + REPETITION)
        times_generated = (count // 2).to(tl.float32)
        x = tl.where(count == 0, x, tl.where(x > 0, x / repetition, x * repetition))
        was_generated = times_generated > 0
        penalty = tl.load(params + PRESENCE) + tl.load(params + FREQUENCY) * times_generated
        x -= tl.where(was_generated, penalty, 0)
    if mask >= 0:
        mask_row = masks + mask * tl.cdiv(SIZE, 32) * 4
        bits = tl.load(mask_row + token // 8, is_allowed, 0).to(tl.int32)
        is_allowed &= ((bits >> (token % 8)) & 1) == 1
    x = tl.where(x == x, x, float("inf"))  # A maximum would pass over a NaN.
    x = tl.where(is_allowed, x, -float("inf"))
    tl.store(scores + row * CHUNKS * CHUNK + token, x, (chunk < CHUNKS)[:, None])
    tl.store(maxima + row * CHUNKS + chunk, tl.max(x, 1), chunk < CHUNKS)


@triton.jit
def _weights(x: tensor, top_score: tensor, params: tensor, floor: tensor) -> tensor:
    """Return the weights of scores. The best token weighs 1, and those below the floor 0."""
    weights = tl.exp((x - top_score) / tl.load(params + TEMPERATURE))
    return tl.where(weights >= floor, weights, 0)


@triton.jit
def _kept(
    scores: tensor,
    length: tensor,
    top_score: tensor,
    params: tensor,
    floor: tensor,
    COUNT: constexpr,
) -> tensor:
    """Return the total weight of the tokens that reach the floor, or with `COUNT`, their number."""
    sums = tl.zeros([STRIDE], tl.float32)
    for start in range(0, length, STRIDE):
        offsets = start + tl.arange(0, STRIDE)
        x = tl.load(scores + offsets, offsets < length, -float("inf"))
        weights = _weights(x, top_score, params, floor)
        sums += (weights > 0).to(tl.float32) if COUNT else weights
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    scores: tensor,
    length: tensor,
    top_score: tensor,
    params: tensor,
    min_floor: tensor,
    goal: tensor,
    COUNT: constexpr,
) -> tensor:
    """Return the highest floor, from `min_floor` on, at which `_kept` still reaches `goal`.

    Floats from 0 to 1 are ordered as their 30 bits are. So this is a binary search that tries each
    bit, from the highest down, and keeps it if enough tokens remain.
    """
    bits = tl.full([], 0, tl.int32)
    for place in range(30):
        candidate = bits | (1 << (29 - place))
        floor = tl.maximum(candidate.to(tl.float32, bitcast=True), min_floor)
        keeps_enough = _kept(scores, length, top_score, params, floor, COUNT) >= goal
        bits = tl.where(keeps_enough & (floor <= 1), candidate, bits)
    return tl.maximum(bits.to(tl.float32, bitcast=True), min_floor)


@triton.jit
def find_floor(
    scores: tensor, floors: tensor, params: tensor, CHUNKS: constexpr, best: tensor, SIZE: constexpr
) -> None:
    """Find the lowest weight that top-k, top-p and min-p leave in one row."""
    row = tl.program_id(0).to(tl.int64)
    scores = scores + row * CHUNKS * CHUNK
    best = best + row * BEST
    params = params + row * NUM_PARAMS
    top_score = tl.load(best)
    top_k = tl.load(params + TOP_K)
    top_p = tl.load(params + TOP_P)
    floor = tl.full([], 0, tl.float32)
    length = tl.full([], SIZE, tl.int32)
    if top_k <= BEST:
        floor = _weights(tl.load(best + top_k.to(tl.int32) - 1), top_score, params, floor)
        # Top-p now has to search only the best scores.
        scores = best
        length = tl.full([], BEST, tl.int32)
    elif top_k < SIZE:
        floor = _highest_floor(scores, length, top_score, params, floor, top_k, True)
    if top_p < 1:
        goal = top_p * _kept(scores, length, top_score, params, floor, False)
        floor = _highest_floor(scores, length, top_score, params, floor, goal, False)
    tl.store(floors + row, tl.maximum(floor, tl.load(params + MIN_P)))


@triton.jit
def weigh(
    scores: tensor, floors: tensor, params: tensor, CHUNKS: constexpr, best: tensor, maxima: tensor
) -> None:
    """Replace the maxima of some chunks with their summed weights.

    Only a chunk whose maximum reaches the floor is read, and few do.
    """
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    top_score = tl.load(best + row * BEST)
    floor = tl.load(floors + row)
    params = params + row * NUM_PARAMS
    places = row * CHUNKS + chunk
    in_bounds = chunk < CHUNKS
    maximum = tl.load(maxima + places, in_bounds, -float("inf"))
    reaches_floor = _weights(maximum, top_score, params, floor) > 0
    offsets = places[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = tl.load(scores + offsets, reaches_floor[:, None], -float("inf"))
    sums = tl.sum(_weights(x, top_score, params, floor), 1)
    tl.debug_barrier()  # Several threads read each maximum.
    tl.store(maxima + places, sums, in_bounds)


@triton.jit
def _find_place(weights: tensor, places: tensor, goal: tensor) -> tuple[tensor, tensor]:
    """Return the place at which the running sum passes `goal`, and what remains of `goal` there."""
    sum_before = tl.cumsum(weights, 0) - weights
    first_place = tl.min(tl.where(weights > 0, places, tl.max(places)))
    place = tl.max(tl.where((weights > 0) & (sum_before <= goal), places, first_place))
    return place, goal - tl.sum(tl.where(places == place, sum_before, 0))


@triton.jit
def draw(
    scores: tensor,
    floors: tensor,
    params: tensor,
    CHUNKS: constexpr,
    best: tensor,
    sums: tensor,
    tokens: tensor,
    PADDED: constexpr,
) -> None:
    """Draw one row's token, or store -1 if its logits are not finite."""
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, PADDED)
    lanes = tl.arange(0, CHUNK)
    top_score = tl.load(best + row * BEST)
    floor = tl.load(floors + row)
    params = params + row * NUM_PARAMS
    weights = tl.load(sums + row * CHUNKS + chunks, chunks < CHUNKS, 0)
    chunk, goal = _find_place(weights, chunks, tl.load(params + RANDOM) * tl.sum(weights))
    x = tl.load(scores + (row * CHUNKS + chunk) * CHUNK + lanes, chunk < CHUNKS, -float("inf"))
    lane, _ = _find_place(_weights(x, top_score, params, floor), lanes, goal)
    is_valid = (tl.abs(top_score) < float("inf")) & (tl.sum(weights) > 0)
    tl.store(tokens + row, tl.where(is_valid, chunk * CHUNK + lane, -1))

"""Triton kernels for the gated delta rule, on states that stay in their blocks.

A row of `spans` is a sequence's first row, its number of rows, its first row in the packed order,
and its place among the chunked prompts or -1. Between `convolve` and `gate`, rows are packed.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# These change from step to step or from layer to layer, and would each be compiled anew.
_VARYING = ["positions", "tables", "table_stride", "first_cell"]
_BY_ROW = [*_VARYING, "sequences"]


@triton.jit
def _cell(
    cells: tensor,
    table: tensor,
    number: tensor,
    STRIDE: constexpr,
    PER_BLOCK: constexpr,
    CELL: constexpr,
) -> tensor:
    block = tl.load(table + number // PER_BLOCK)
    return cells + block.to(tl.int64) * STRIDE + number % PER_BLOCK * CELL


@triton.jit
def _mix(
    x: tensor,
    taps: tensor,
    past: tensor,
    inside: tensor,
    earlier: tensor,
    resumes: tensor,
    WIDTH: constexpr,
    CHANNELS: constexpr,
    TAPS: constexpr,
    PAST: constexpr,
) -> tensor:
    """Some channels of a token's convolution. `earlier` tokens of its sequence are in the step."""
    total = tl.load(x, inside, 0) * tl.load(taps + (TAPS - 1) * CHANNELS, inside, 0)
    for back in tl.static_range(1, TAPS):
        new = tl.load(x - back * WIDTH, inside & (back <= earlier), 0)
        kept = inside & (back > earlier) & resumes
        old = tl.load(past + (TAPS - 1 - back + earlier) * PAST, kept, 0)
        total += (old + new) * tl.load(taps + (TAPS - 1 - back) * CHANNELS, inside, 0)
    return total * tl.sigmoid(total)


@triton.jit(do_not_specialize=_BY_ROW, do_not_specialize_on_alignment=_BY_ROW)
def convolve(
    cells: tensor,
    spans: tensor,
    positions: tensor,
    tables: tensor,
    table_stride: int,
    first_cell: int,
    BLOCKS: constexpr,
    STRIDE: constexpr,
    PER_BLOCK: constexpr,
    CELL: constexpr,
    HEADS: constexpr,
    KEY_DIM: constexpr,
    DIM: constexpr,
    PADDED_KEY: constexpr,
    x: tensor,
    queries: tensor,
    keys: tensor,
    values: tensor,
    decays: tensor,
    strengths: tensor,
    KEY_HEADS: constexpr,
    TAPS: constexpr,
    sequences: tensor,
    gates: tensor,
    taps: tensor,
    rates: tensor,
    biases: tensor,
    PADDED_GROUP: constexpr,
    PADDED: constexpr,
) -> None:
    """One token's unit query and key of one head, and the values and gates of those sharing it."""
    GROUP: constexpr = HEADS // KEY_HEADS
    CHANNELS: constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    WIDTH: constexpr = CHANNELS + HEADS * DIM
    PAST: constexpr = 2 * KEY_DIM + DIM
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence = tl.load(sequences + row)
    first = tl.load(spans + 4 * sequence)
    earlier, resumes = row - first, tl.load(positions + first) > 0
    packed = tl.load(spans + 4 * sequence + 2) + earlier
    table, x = tables + sequence * table_stride + BLOCKS, x + row * WIDTH
    cells += KEY_DIM * DIM

    dims = tl.arange(0, PADDED_KEY)
    past = _cell(cells, table, first_cell + key_head * GROUP, STRIDE, PER_BLOCK, CELL) + dims
    for side in tl.static_range(2):
        at = (side * KEY_HEADS + key_head) * KEY_DIM + dims
        unit = _mix(
            x + at, taps + at, past + side * KEY_DIM, dims < KEY_DIM, earlier, resumes,
            WIDTH, CHANNELS, TAPS, PAST,
        )  # fmt: skip
        unit *= tl.rsqrt(tl.sum(unit * unit) + 1e-6)
        target = queries if side == 0 else keys
        tl.store(target + (packed * KEY_HEADS + key_head) * KEY_DIM + dims, unit, dims < KEY_DIM)

    members, columns = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED)[None, :]
    heads, live = key_head * GROUP + tl.minimum(members, GROUP - 1), members < GROUP
    inside = live[:, None] & (columns < DIM)
    pasts = _cell(cells, table, first_cell + heads, STRIDE, PER_BLOCK, CELL)[:, None] + columns
    channels = 2 * KEY_HEADS * KEY_DIM + heads[:, None] * DIM + columns
    mixed = _mix(
        x + channels, taps + channels, pasts + 2 * KEY_DIM, inside, earlier, resumes,
        WIDTH, CHANNELS, TAPS, PAST,
    )  # fmt: skip
    places = packed * HEADS + heads
    tl.store(values + places[:, None] * DIM + columns, mixed, inside)

    gates += row * 2 * HEADS + heads
    tl.store(strengths + places, tl.sigmoid(tl.load(gates).to(tl.float32)), live)
    pace = tl.load(gates + HEADS) + tl.load(biases + heads)
    softplus = tl.maximum(pace, 0) + tl.log(1 + tl.exp(-tl.abs(pace)))
    tl.store(decays + places, tl.load(rates + heads) * softplus, live)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_VARYING)
def gather_states(
    cells: tensor,
    spans: tensor,
    positions: tensor,
    tables: tensor,
    table_stride: int,
    first_cell: int,
    BLOCKS: constexpr,
    STRIDE: constexpr,
    PER_BLOCK: constexpr,
    CELL: constexpr,
    HEADS: constexpr,
    KEY_DIM: constexpr,
    DIM: constexpr,
    STEP: constexpr,
    out: tensor,
    chunked: tensor,
) -> None:
    """Part of one matrix of one of the `chunked` sequences, or zeros if it has none yet."""
    head, place = tl.program_id(1), tl.program_id(2)
    at, sequence = tl.program_id(0) * STEP + tl.arange(0, STEP), tl.load(chunked + place)
    used, inside = tl.load(spans + 4 * sequence + 3) >= 0, at < KEY_DIM * DIM
    resumes = tl.load(positions + tl.load(spans + 4 * sequence), used, 0) > 0
    table = tables + sequence * table_stride + BLOCKS
    source = _cell(cells, table, first_cell + head, STRIDE, PER_BLOCK, CELL)
    state = tl.load(source + at, inside & resumes, 0)
    tl.store(out + (place * HEADS + head) * KEY_DIM * DIM + at, state, inside)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_VARYING)
def recur(
    cells: tensor,
    spans: tensor,
    positions: tensor,
    tables: tensor,
    table_stride: int,
    first_cell: int,
    BLOCKS: constexpr,
    STRIDE: constexpr,
    PER_BLOCK: constexpr,
    CELL: constexpr,
    HEADS: constexpr,
    KEY_DIM: constexpr,
    DIM: constexpr,
    PADDED_KEY: constexpr,
    x: tensor,
    queries: tensor,
    keys: tensor,
    values: tensor,
    decays: tensor,
    strengths: tensor,
    KEY_HEADS: constexpr,
    TAPS: constexpr,
    out: tensor,
    finals: tensor,
    PADDED_PAST: constexpr,
    PART: constexpr,
    STAGES: constexpr,
) -> None:
    """Holds `PART` columns of one head's matrix in registers, and walks its sequence's tokens.

    For a chunked prompt it only stores the matrix from `finals`. The first part also moves the
    convolution's inputs on. No other program touches the same values, so that can be in place.
    """
    part, head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    span = spans + 4 * sequence
    count = tl.load(span + 1)
    if count == 0:
        return
    first, packed, place = tl.load(span), tl.load(span + 2).to(tl.int64), tl.load(span + 3)
    resumes, table = tl.load(positions + first) > 0, tables + sequence * table_stride
    target = _cell(cells, table, first_cell + head, STRIDE, PER_BLOCK, CELL)
    source = _cell(cells, table + BLOCKS, first_cell + head, STRIDE, PER_BLOCK, CELL)
    key_head = head // (HEADS // KEY_HEADS)

    dims, columns = tl.arange(0, PADDED_KEY), part * PART + tl.arange(0, PART)
    at = dims[:, None] * DIM + columns[None, :]
    inside = (dims < KEY_DIM)[:, None] & (columns < DIM)[None, :]
    if place >= 0:
        state = tl.load(finals + (place * HEADS + head) * KEY_DIM * DIM + at, inside, 0)
    else:
        state = tl.load(source + at, inside & resumes, 0)
    for token in tl.range(0, tl.where(place >= 0, 0, count), num_stages=STAGES):
        shared = ((packed + token) * KEY_HEADS + key_head) * KEY_DIM + dims
        own = (packed + token) * HEADS + head
        query = tl.load(queries + shared, dims < KEY_DIM, 0).to(tl.float32)[:, None]
        key = tl.load(keys + shared, dims < KEY_DIM, 0).to(tl.float32)[:, None]
        value = tl.load(values + own * DIM + columns, columns < DIM, 0)
        state *= tl.exp(tl.load(decays + own))
        state += key * ((value - tl.sum(state * key, 0)) * tl.load(strengths + own))[None, :]
        read = tl.sum(state * query, 0) * KEY_DIM**-0.5
        tl.store(out + own * DIM + columns, read, columns < DIM)
    tl.store(target + at, state, inside)

    if part == 0:
        PAST: constexpr = 2 * KEY_DIM + DIM
        WIDTH: constexpr = 2 * (KEY_HEADS * KEY_DIM + HEADS * DIM)
        places = tl.arange(0, PADDED_PAST)
        channels = (places // KEY_DIM * KEY_HEADS + key_head) * KEY_DIM + places % KEY_DIM
        of_values = 2 * (KEY_HEADS - 1) * KEY_DIM + head * DIM + places
        inputs = (
            x + first.to(tl.int64) * WIDTH + tl.where(places < 2 * KEY_DIM, channels, of_values)
        )
        kept, real = KEY_DIM * DIM + places, places < PAST
        for age in tl.static_range(TAPS - 1):  # oldest first, so each is read before it is written
            row = count - (TAPS - 1) + age
            new = tl.load(inputs + row.to(tl.int64) * WIDTH, real & (row >= 0), 0)
            old = tl.load(source + kept + (age + count) * PAST, real & (row < 0) & resumes, 0)
            tl.debug_barrier()
            tl.store(target + kept + age * PAST, old + new, real)


@triton.jit(do_not_specialize_on_alignment=["sequences"])
def gate(
    out: tensor,
    read: tensor,
    x: tensor,
    spans: tensor,
    sequences: tensor,
    norm: tensor,
    eps: float,
    WIDTH: constexpr,
    HEADS: constexpr,
    DIM: constexpr,
    PADDED_HEADS: constexpr,
    PADDED: constexpr,
) -> None:
    """The gated norm of one token's heads, from its packed row to its own."""
    row = tl.program_id(0).to(tl.int64)
    span = spans + 4 * tl.load(sequences + row)
    packed = tl.load(span + 2) + row - tl.load(span)
    heads, columns = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    at, inside = heads * DIM + columns, (heads < HEADS) & (columns < DIM)
    values = tl.load(read + packed * HEADS * DIM + at, inside, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    gates = tl.load(x + (row + 1) * WIDTH - HEADS * DIM + at, inside, 0).to(tl.float32)
    values *= tl.load(norm + columns, columns < DIM, 0) * gates * tl.sigmoid(gates)
    tl.store(out + row * HEADS * DIM + at, values, inside)

"""Triton kernels for the gated delta rule, on states that stay in their blocks.

A row of `spans` has four values for a sequence: its first row, its number of rows, its first row in
the packed order, and its place among the chunked prefills or -1. Between `convolve` and `gate`, the
rows are in the packed order.

A block has `PER_BLOCK` cells, `CELL` values apart, and blocks are `STRIDE` values apart. A row of
`tables` has the `BLOCKS` blocks to write, and then those to read. `DeltaWeights` describes a cell,
whose "history" is the convolution's earlier inputs.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# These change from step to step or from layer to layer, and each would be compiled anew.
_VARYING = ["positions", "tables", "table_stride", "first_cell"]
_BY_ROW = [*_VARYING, "sequences"]


@triton.jit
def _cell_pointer(
    cells: tensor,
    table: tensor,
    number: tensor,
    STRIDE: constexpr,
    PER_BLOCK: constexpr,
    CELL: constexpr,
) -> tensor:
    """Return a pointer to the cell of this number, within the blocks that `table` lists."""
    block = tl.load(table + number // PER_BLOCK)
    return cells + block.to(tl.int64) * STRIDE + number % PER_BLOCK * CELL


@triton.jit
def _convolve_channels(
    x: tensor,
    taps: tensor,
    history: tensor,
    in_bounds: tensor,
    num_earlier: tensor,
    resumes: tensor,
    WIDTH: constexpr,
    CHANNELS: constexpr,
    TAPS: constexpr,
    HISTORY: constexpr,
) -> tensor:
    """Return the SiLU of the convolution, for some channels of one token.

    The step has `num_earlier` tokens of the sequence before this one. Any older input comes from
    `history`, if the sequence `resumes` from a state.
    """
    total = tl.load(x, in_bounds, 0) * tl.load(taps + (TAPS - 1) * CHANNELS, in_bounds, 0)
    for back in tl.static_range(1, TAPS):
        from_step = tl.load(x - back * WIDTH, in_bounds & (back <= num_earlier), 0)
        is_in_history = in_bounds & (back > num_earlier) & resumes
        from_history = tl.load(
            history + (TAPS - 1 - back + num_earlier) * HISTORY, is_in_history, 0
        )
        value = from_history + from_step  # At least one of them is 0.
        total += value * tl.load(taps + (TAPS - 1 - back) * CHANNELS, in_bounds, 0)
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
    """Prepare one key head of one token for the recurrence.

    That is its query and key at unit length, and the values, strengths and log-decays of the heads
    that share them.
    """
    GROUP: constexpr = HEADS // KEY_HEADS
    CHANNELS: constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    WIDTH: constexpr = CHANNELS + HEADS * DIM
    HISTORY: constexpr = 2 * KEY_DIM + DIM
    row = tl.program_id(0).to(tl.int64)
    key_head = tl.program_id(1)
    sequence = tl.load(sequences + row)
    first_row = tl.load(spans + 4 * sequence)
    num_earlier = row - first_row
    resumes = tl.load(positions + first_row) > 0
    packed_row = tl.load(spans + 4 * sequence + 2) + num_earlier
    table = tables + sequence * table_stride + BLOCKS
    x = x + row * WIDTH
    cells += KEY_DIM * DIM  # A cell's history follows its matrix.

    dims = tl.arange(0, PADDED_KEY)
    cell = _cell_pointer(cells, table, first_cell + key_head * GROUP, STRIDE, PER_BLOCK, CELL)
    history = cell + dims
    for side in tl.static_range(2):  # The query is side 0, and the key is side 1.
        key_channels = (side * KEY_HEADS + key_head) * KEY_DIM + dims
        unit = _convolve_channels(
            x + key_channels, taps + key_channels, history + side * KEY_DIM, dims < KEY_DIM,
            num_earlier, resumes, WIDTH, CHANNELS, TAPS, HISTORY,
        )  # fmt: skip
        unit *= tl.rsqrt(tl.sum(unit * unit) + 1e-6)
        target = queries if side == 0 else keys
        pointers = target + (packed_row * KEY_HEADS + key_head) * KEY_DIM + dims
        tl.store(pointers, unit, dims < KEY_DIM)

    members = tl.arange(0, PADDED_GROUP)
    columns = tl.arange(0, PADDED)[None, :]
    heads = key_head * GROUP + tl.minimum(members, GROUP - 1)
    is_member = members < GROUP
    in_bounds = is_member[:, None] & (columns < DIM)
    head_cells = _cell_pointer(cells, table, first_cell + heads, STRIDE, PER_BLOCK, CELL)
    histories = head_cells[:, None] + columns
    channels = 2 * KEY_HEADS * KEY_DIM + heads[:, None] * DIM + columns
    convolved = _convolve_channels(
        x + channels, taps + channels, histories + 2 * KEY_DIM, in_bounds,
        num_earlier, resumes, WIDTH, CHANNELS, TAPS, HISTORY,
    )  # fmt: skip
    packed_heads = packed_row * HEADS + heads
    tl.store(values + packed_heads[:, None] * DIM + columns, convolved, in_bounds)

    gates += row * 2 * HEADS + heads
    tl.store(strengths + packed_heads, tl.sigmoid(tl.load(gates).to(tl.float32)), is_member)
    decay_gate = tl.load(gates + HEADS) + tl.load(biases + heads)
    softplus = tl.maximum(decay_gate, 0) + tl.log(1 + tl.exp(-tl.abs(decay_gate)))
    tl.store(decays + packed_heads, tl.load(rates + heads) * softplus, is_member)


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
    """Copy `STEP` values of one matrix of a `chunked` sequence, or zeros if it has no state yet."""
    head = tl.program_id(1)
    place = tl.program_id(2)
    offsets = tl.program_id(0) * STEP + tl.arange(0, STEP)
    sequence = tl.load(chunked + place)
    is_chunked = tl.load(spans + 4 * sequence + 3) >= 0
    in_bounds = offsets < KEY_DIM * DIM
    resumes = tl.load(positions + tl.load(spans + 4 * sequence), is_chunked, 0) > 0
    table = tables + sequence * table_stride + BLOCKS
    source = _cell_pointer(cells, table, first_cell + head, STRIDE, PER_BLOCK, CELL)
    state = tl.load(source + offsets, in_bounds & resumes, 0)
    tl.store(out + (place * HEADS + head) * KEY_DIM * DIM + offsets, state, in_bounds)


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
    final_states: tensor,
    PADDED_HISTORY: constexpr,
    PART: constexpr,
    STAGES: constexpr,
) -> None:
    """Hold `PART` columns of one head's matrix in registers, and walk its sequence's tokens.

    For a chunked prefill it only stores the matrix from `final_states`. The first part also
    advances the history. No other program touches the same values, so that can be done in place.
    """
    part = tl.program_id(0)
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    span = spans + 4 * sequence
    num_rows = tl.load(span + 1)
    if num_rows == 0:
        return
    first_row = tl.load(span)
    packed_row = tl.load(span + 2).to(tl.int64)
    chunk_place = tl.load(span + 3)
    resumes = tl.load(positions + first_row) > 0
    table = tables + sequence * table_stride
    target = _cell_pointer(cells, table, first_cell + head, STRIDE, PER_BLOCK, CELL)
    source = _cell_pointer(cells, table + BLOCKS, first_cell + head, STRIDE, PER_BLOCK, CELL)
    key_head = head // (HEADS // KEY_HEADS)

    dims = tl.arange(0, PADDED_KEY)
    columns = part * PART + tl.arange(0, PART)
    offsets = dims[:, None] * DIM + columns[None, :]
    in_bounds = (dims < KEY_DIM)[:, None] & (columns < DIM)[None, :]
    if chunk_place >= 0:
        final_state = final_states + (chunk_place * HEADS + head) * KEY_DIM * DIM
        state = tl.load(final_state + offsets, in_bounds, 0)
    else:
        state = tl.load(source + offsets, in_bounds & resumes, 0)
    for token in tl.range(0, tl.where(chunk_place >= 0, 0, num_rows), num_stages=STAGES):
        key_offsets = ((packed_row + token) * KEY_HEADS + key_head) * KEY_DIM + dims
        packed_head = (packed_row + token) * HEADS + head
        query = tl.load(queries + key_offsets, dims < KEY_DIM, 0).to(tl.float32)[:, None]
        key = tl.load(keys + key_offsets, dims < KEY_DIM, 0).to(tl.float32)[:, None]
        value = tl.load(values + packed_head * DIM + columns, columns < DIM, 0)
        state *= tl.exp(tl.load(decays + packed_head))
        correction = (value - tl.sum(state * key, 0)) * tl.load(strengths + packed_head)
        state += key * correction[None, :]
        recalled = tl.sum(state * query, 0) * KEY_DIM**-0.5
        tl.store(out + packed_head * DIM + columns, recalled, columns < DIM)
    tl.store(target + offsets, state, in_bounds)

    if part == 0:
        HISTORY: constexpr = 2 * KEY_DIM + DIM
        WIDTH: constexpr = 2 * (KEY_HEADS * KEY_DIM + HEADS * DIM)
        # An entry of the history has the head's query, key and value. Find their channels in `x`.
        places = tl.arange(0, PADDED_HISTORY)
        key_channels = (places // KEY_DIM * KEY_HEADS + key_head) * KEY_DIM + places % KEY_DIM
        value_channels = 2 * (KEY_HEADS - 1) * KEY_DIM + head * DIM + places
        first_input = x + first_row.to(tl.int64) * WIDTH
        inputs = first_input + tl.where(places < 2 * KEY_DIM, key_channels, value_channels)
        history = KEY_DIM * DIM + places
        is_place = places < HISTORY
        # The oldest entry comes first, so each is read before it is overwritten.
        for entry in tl.static_range(TAPS - 1):
            row = num_rows - (TAPS - 1) + entry
            from_step = tl.load(inputs + row.to(tl.int64) * WIDTH, is_place & (row >= 0), 0)
            old_entry = source + history + (entry + num_rows) * HISTORY
            from_history = tl.load(old_entry, is_place & (row < 0) & resumes, 0)
            tl.debug_barrier()
            tl.store(target + history + entry * HISTORY, from_history + from_step, is_place)


@triton.jit(do_not_specialize_on_alignment=["sequences"])
def gate(
    out: tensor,
    recalled: tensor,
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
    """Apply the gated norm to one token's heads, and move them from its packed row to its own."""
    row = tl.program_id(0).to(tl.int64)
    span = spans + 4 * tl.load(sequences + row)
    packed_row = tl.load(span + 2) + row - tl.load(span)
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    offsets = heads * DIM + columns
    in_bounds = (heads < HEADS) & (columns < DIM)
    values = tl.load(recalled + packed_row * HEADS * DIM + offsets, in_bounds, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    # The output gates end the row of `x`.
    gates = tl.load(x + (row + 1) * WIDTH - HEADS * DIM + offsets, in_bounds, 0).to(tl.float32)
    values *= tl.load(norm + columns, columns < DIM, 0) * gates * tl.sigmoid(gates)
    tl.store(out + row * HEADS * DIM + offsets, values, in_bounds)

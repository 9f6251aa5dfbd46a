"""The gated delta rule: a token at a time, or for a step's longest prompts, in fla-core's chunks.

That library reads and writes a whole state for each sequence that it might be given, used or not.
So it gets only a few, whose rows are packed first, and the others walk their tokens side by side.
"""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from engine._ops.cuda import delta_kernels as kernels
from engine._ops.operands import Batch, DeltaWeights, StateCache

ChunkedRule = Callable[..., tuple[Tensor, Tensor]]

CHUNKED_PROMPTS = 4
LEAST_CHUNKED = 64  # tokens; on an H200 the two ways were about level there
_STEP = 2048


def load_chunked_rule() -> ChunkedRule:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    rule: ChunkedRule = chunk_gated_delta_rule
    if "use_graph" not in inspect.signature(rule).parameters:  # it would take and ignore it
        raise ImportError("this version cannot run in a CUDA graph")
    return rule


def _spans(batch: Batch, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The kernels' `spans`, the `most` longest sequences, and the packed rows between those."""
    numbers = torch.arange(len(batch.tables) + 1, dtype=torch.int32, device=batch.tables.device)
    edges = torch.searchsorted(batch.sequences.contiguous(), numbers, out_int32=True)
    firsts, counts = edges[:-1], edges.diff()
    places = torch.full_like(counts, -1)
    if not most:
        return torch.stack([firsts, counts, firsts, places], 1), edges[:0], edges[:0]
    lengths, longest = counts.topk(most)  # so those that are left empty come last, as they must
    chunked = lengths >= LEAST_CHUNKED
    edges = functional.pad((lengths * chunked).cumsum(0, dtype=torch.int32), (1, 0))
    places.scatter_(0, longest, torch.where(chunked, numbers[:most], -1))
    others = counts * (places < 0)
    packed = edges[-1] + others.cumsum(0, dtype=torch.int32) - others
    packed = torch.where(places < 0, packed, edges[places])
    return torch.stack([firsts, counts, packed, places], 1), longest, edges


def delta(
    x: Tensor,
    gates: Tensor,
    cache: StateCache,
    batch: Batch,
    weights: DeltaWeights,
    rule: ChunkedRule | None,
    part: int = 16,
) -> Tensor:
    """A program of the recurrence takes `part` columns of a matrix."""
    (rows, width), sequences, cells = x.shape, len(batch.tables), cache.cells
    heads, dim = len(weights.rates), len(weights.norm)
    key_heads, key_dim, padded = weights.key_heads, weights.key_dim, next_power_of_2(dim)
    most = min(CHUNKED_PROMPTS, sequences) if rule else 0
    if (key := f"spans of {most}") not in batch.tiles:
        batch.tiles[key] = _spans(batch, most)
    spans, longest, edges = batch.tiles[key]

    paged = (cells, spans, batch.positions, batch.tables, batch.tables.stride(0), cache.first)
    layout = (cache.blocks, cells.stride(0), cells.shape[1], cells.stride(1), heads, key_dim, dim)
    queries, keys = (x.new_empty(1, rows, key_heads, key_dim) for _ in range(2))
    decays, strengths = (x.new_empty(1, rows, heads, dtype=torch.float32) for _ in range(2))
    mixed = (queries, keys, x.new_empty(1, rows, heads, dim), decays, strengths)
    shared = (*paged, *layout, next_power_of_2(key_dim), x, *mixed, key_heads, len(weights.taps))
    learned = (weights.taps, weights.rates, weights.biases)
    group = next_power_of_2(heads // key_heads)
    kernels.convolve[rows, key_heads](
        *shared, batch.sequences, gates, *learned, group, padded, num_warps=1
    )

    if rule:
        states = cells.new_empty(most, heads, key_dim, dim)
        kernels.gather_states[cdiv(key_dim * dim, _STEP), heads, most](
            *paged, *layout, _STEP, states, longest
        )
        read, states = rule(
            *mixed, initial_state=states, output_final_state=True, cu_seqlens=edges, use_graph=True
        )
    else:
        read, states = torch.empty_like(mixed[2]), decays
    past, stages = next_power_of_2(2 * key_dim + dim), 4 if rows > sequences else 1
    kernels.recur[cdiv(dim, part), heads, sequences](
        *shared, read, states, past, part, stages, num_warps=1
    )

    out, sizes = x.new_empty(rows, heads * dim), (width, heads, dim, next_power_of_2(heads), padded)
    kernels.gate[rows,](
        out, read, x, spans, batch.sequences, weights.norm, weights.eps, *sizes, num_warps=8
    )
    return out

"""Launches the gated delta rule: a token at a time, or for long prefills, in fla-core's chunks.

That library reads and writes a whole state for each sequence that it might be given, used or not.
So it gets only the few longest prefills, whose rows are packed first. The other sequences walk
their tokens side by side in our own kernel. `reference/delta.py` states the rule.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from engine._ops.cuda import delta_kernels as kernels
from engine._ops.operands import Batch, DeltaWeights, StateCache

ChunkedRule = Callable[..., tuple[Tensor, Tensor]]

MAX_CHUNKED_PREFILLS = 4
MIN_CHUNKED_TOKENS = 64  # On an H200, the two ways were about equally fast at this length.
_GATHER_STEP = 2048  # A program of `gather_states` copies this many values.
_RECUR_COLUMNS = 16  # A program of `recur` holds this many columns of a head's matrix.


class _DeltaPlan(NamedTuple):
    """The packed order of a step's rows, in which the chunked prefills come first.

    For example, take sequences of 1, 100 and 1 rows. The second is chunked, so `spans` is
    [[0, 1, 100, -1], [1, 100, 0, 0], [101, 1, 101, -1]].
    """

    spans: Tensor  # `delta_kernels` describes its four columns.
    longest: Tensor  # These sequences may be chunked.
    chunk_bounds: Tensor  # These are their cumulative lengths, with 0 rows for any not chunked.


def load_chunked_rule() -> ChunkedRule:
    """Import fla-core's chunked rule. Raise `ImportError` if it is missing or too old."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    rule: ChunkedRule = chunk_gated_delta_rule
    # An older version would accept this keyword and ignore it.
    if "use_graph" not in inspect.signature(rule).parameters:
        raise ImportError("this version cannot run in a CUDA graph")
    return rule


def _plan(batch: Batch, max_chunked: int) -> _DeltaPlan:
    """Choose up to `max_chunked` sequences to chunk, on the device, so that a graph can hold it."""
    numbers = torch.arange(len(batch.tables) + 1, dtype=torch.int32, device=batch.tables.device)
    row_bounds = torch.searchsorted(batch.sequences.contiguous(), numbers, out_int32=True)
    first_rows = row_bounds[:-1]
    row_counts = row_bounds.diff()
    chunk_places = torch.full_like(row_counts, -1)
    if not max_chunked:
        spans = torch.stack([first_rows, row_counts, first_rows, chunk_places], 1)
        return _DeltaPlan(spans, longest=row_bounds[:0], chunk_bounds=row_bounds[:0])

    # The longest come first, so the places that stay empty come last, as fla-core needs.
    lengths, longest = row_counts.topk(max_chunked)
    is_chunked = lengths >= MIN_CHUNKED_TOKENS
    chunk_bounds = functional.pad((lengths * is_chunked).cumsum(0, dtype=torch.int32), (1, 0))
    chunk_places.scatter_(0, longest, torch.where(is_chunked, numbers[:max_chunked], -1))
    other_counts = row_counts * (chunk_places < 0)
    packed_rows = chunk_bounds[-1] + other_counts.cumsum(0, dtype=torch.int32) - other_counts
    packed_rows = torch.where(chunk_places < 0, packed_rows, chunk_bounds[chunk_places])
    spans = torch.stack([first_rows, row_counts, packed_rows, chunk_places], 1)
    return _DeltaPlan(spans, longest, chunk_bounds)


def delta(
    x: Tensor,
    gates: Tensor,
    cache: StateCache,
    batch: Batch,
    weights: DeltaWeights,
    rule: ChunkedRule | None,
) -> Tensor:
    """Compute `Kernels.delta`. Without a `rule`, no prefill is chunked."""
    num_rows, width = x.shape
    num_sequences = len(batch.tables)
    num_heads = len(weights.rates)
    value_dim = len(weights.norm)
    key_heads = weights.key_heads
    key_dim = weights.key_dim
    max_chunked = min(MAX_CHUNKED_PREFILLS, num_sequences) if rule else 0
    plan_key = ("delta", max_chunked)
    if plan_key not in batch.plans:
        batch.plans[plan_key] = _plan(batch, max_chunked)
    plan: _DeltaPlan = batch.plans[plan_key]

    # `convolve` fills these, in the packed order.
    queries = x.new_empty(1, num_rows, key_heads, key_dim)
    keys = x.new_empty(1, num_rows, key_heads, key_dim)
    decays = x.new_empty(1, num_rows, num_heads, dtype=torch.float32)
    strengths = x.new_empty(1, num_rows, num_heads, dtype=torch.float32)
    values = x.new_empty(1, num_rows, num_heads, value_dim)
    state_arguments = {
        "cells": cache.cells,
        "spans": plan.spans,
        "positions": batch.positions,
        "tables": batch.tables,
        "table_stride": batch.tables.stride(0),
        "first_cell": cache.first,
        "BLOCKS": cache.blocks,
        "STRIDE": cache.cells.stride(0),
        "PER_BLOCK": cache.cells.shape[1],
        "CELL": cache.cells.stride(1),
        "HEADS": num_heads,
        "KEY_DIM": key_dim,
        "DIM": value_dim,
    }
    token_arguments = {
        "PADDED_KEY": next_power_of_2(key_dim),
        "x": x,
        "queries": queries,
        "keys": keys,
        "values": values,
        "decays": decays,
        "strengths": strengths,
        "KEY_HEADS": key_heads,
        "TAPS": len(weights.taps),
    }
    kernels.convolve[num_rows, key_heads](
        **state_arguments,
        **token_arguments,
        sequences=batch.sequences,
        gates=gates,
        taps=weights.taps,
        rates=weights.rates,
        biases=weights.biases,
        PADDED_GROUP=next_power_of_2(num_heads // key_heads),
        PADDED=next_power_of_2(value_dim),
        num_warps=1,
    )

    if rule:
        states = cache.cells.new_empty(max_chunked, num_heads, key_dim, value_dim)
        kernels.gather_states[cdiv(key_dim * value_dim, _GATHER_STEP), num_heads, max_chunked](
            **state_arguments, STEP=_GATHER_STEP, out=states, chunked=plan.longest
        )
        recalled, states = rule(
            queries,
            keys,
            values,
            decays,
            strengths,
            initial_state=states,
            output_final_state=True,
            cu_seqlens=plan.chunk_bounds,
            use_graph=True,
        )
    else:
        recalled = torch.empty_like(values)
        states = decays  # No final state is read, so any fp32 tensor stands in.
    has_prefill = num_rows > num_sequences
    kernels.recur[cdiv(value_dim, _RECUR_COLUMNS), num_heads, num_sequences](
        **state_arguments,
        **token_arguments,
        out=recalled,
        final_states=states,
        PADDED_HISTORY=next_power_of_2(2 * key_dim + value_dim),
        PART=_RECUR_COLUMNS,
        STAGES=4 if has_prefill else 1,
        num_warps=1,
    )

    out = x.new_empty(num_rows, num_heads * value_dim)
    kernels.gate[num_rows,](
        out=out,
        recalled=recalled,
        x=x,
        spans=plan.spans,
        sequences=batch.sequences,
        norm=weights.norm,
        eps=weights.eps,
        WIDTH=width,
        HEADS=num_heads,
        DIM=value_dim,
        PADDED_HEADS=next_power_of_2(num_heads),
        PADDED=next_power_of_2(value_dim),
        num_warps=8,
    )
    return out

"""The gated delta rule in plain torch, a token at a time.

Each head keeps a matrix `S` of [key_dim, value_dim]. A token's query `q`, key `k` and value `v`
come from a short causal convolution, and `q` and `k` are scaled to unit length. Then:

    S = S * decay
    S = S + k.T @ (v - k @ S) * strength    # This moves what `k` recalls towards `v`.
    output = q @ S / sqrt(key_dim)
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine._ops.operands import Batch, DeltaWeights, StateCache


def delta(
    x: Tensor, gates: Tensor, cache: StateCache, batch: Batch, weights: DeltaWeights
) -> Tensor:
    """Compute `Kernels.delta`."""
    num_heads = len(weights.rates)
    key_dim = weights.key_dim
    value_dim = len(weights.norm)
    num_channels = weights.taps.shape[1]
    inputs = _by_head(x[:, :num_channels].float(), weights)
    taps = _by_head(weights.taps, weights).transpose(0, 1)
    strength_gates, decay_gates = gates.float().chunk(2, dim=1)
    strengths = strength_gates.sigmoid()
    decays = (weights.rates * functional.softplus(decay_gates + weights.biases)).exp()

    cell_numbers = cache.first + torch.arange(num_heads, device=x.device)
    cells_per_block = cache.cells.shape[1]
    table_columns = cell_numbers // cells_per_block
    slots = cell_numbers % cells_per_block
    matrix_size = key_dim * value_dim
    history_size = taps[0, 1:].numel()
    cell_size = matrix_size + history_size

    out = inputs.new_empty(len(x), num_heads, value_dim)
    first_row = 0
    sequences, row_counts = batch.sequences.unique_consecutive(return_counts=True)
    for table, num_rows in zip(batch.tables[sequences], row_counts.tolist(), strict=True):
        cells = cache.cells[table[cache.blocks + table_columns], slots, :cell_size]
        if not batch.positions[first_row]:
            cells.zero_()  # A new sequence starts from an empty state.
        state, history = cells.split([matrix_size, history_size], dim=1)
        state = state.unflatten(1, (key_dim, value_dim))
        history = history.unflatten(1, (-1, taps.shape[2]))
        for row in range(first_row, first_row + num_rows):
            window = torch.cat([history, inputs[row, :, None]], dim=1)
            convolved = functional.silu((window * taps).sum(1, keepdim=True))
            history = window[:, 1:]
            q, k, v = convolved.split([key_dim, key_dim, value_dim], dim=2)
            q = _unit_length(q)
            k = _unit_length(k)
            state = state * decays[row, :, None, None]
            state = state + k.mT * ((v - k @ state) * strengths[row, :, None, None])
            out[row] = (q @ state)[:, 0] * key_dim**-0.5
        first_row += num_rows
        cells = torch.cat([state.flatten(1), history.flatten(1)], dim=1)
        cache.cells[table[table_columns], slots, :cell_size] = cells

    out = functional.rms_norm(out, [value_dim], weights.norm, weights.eps).flatten(1)
    return (out * functional.silu(x[:, num_channels:].float())).to(x.dtype)


def _by_head(channels: Tensor, weights: DeltaWeights) -> Tensor:
    """Regroup [rows, channels] as [rows, heads, the head's query, key and value].

    Neighbouring heads share a query and a key.
    """
    num_heads = len(weights.rates)
    value_dim = len(weights.norm)
    key_width = weights.key_heads * weights.key_dim
    q, k, v = channels.split([key_width, key_width, num_heads * value_dim], dim=1)
    q = q.unflatten(1, (weights.key_heads, -1))
    k = k.unflatten(1, (weights.key_heads, -1))
    shared = torch.cat([q, k], dim=2).repeat_interleave(num_heads // weights.key_heads, dim=1)
    return torch.cat([shared, v.unflatten(1, (num_heads, value_dim))], dim=2)


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt()

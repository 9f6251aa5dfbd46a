"""The gated delta rule in plain torch, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from engine._ops.operands import Batch, DeltaWeights, StateCache


def delta(x: Tensor, gates: Tensor, cache: StateCache, batch: Batch, w: DeltaWeights) -> Tensor:
    heads, dim, channels = len(w.rates), len(w.norm), w.taps.shape[1]

    def by_head(mixed: Tensor) -> Tensor:
        """[n, heads, its query, key and value]. Neighbouring heads share a query and a key."""
        q, k, v = mixed.split([w.key_heads * w.key_dim] * 2 + [heads * dim], dim=1)
        shared = torch.cat([each.unflatten(1, (w.key_heads, -1)) for each in (q, k)], dim=2)
        shared = shared.repeat_interleave(heads // w.key_heads, dim=1)
        return torch.cat([shared, v.unflatten(1, (heads, dim))], dim=2)

    inputs, taps = by_head(x[:, :channels].float()), by_head(w.taps).transpose(0, 1)
    strengths, decays = gates.float().chunk(2, dim=1)
    strengths, decays = (
        strengths.sigmoid(),
        (w.rates * functional.softplus(decays + w.biases)).exp(),
    )
    numbers = cache.first + torch.arange(heads, device=x.device)
    columns, slots = numbers // cache.cells.shape[1], numbers % cache.cells.shape[1]
    sizes = [w.key_dim * dim, taps[0, 1:].numel()]
    out, row = inputs.new_empty(len(x), heads, dim), 0

    present, counts = batch.sequences.unique_consecutive(return_counts=True)
    for table, count in zip(batch.tables[present], counts.tolist(), strict=True):
        cells = cache.cells[table[cache.blocks + columns], slots, : sum(sizes)]
        state, past = (cells if batch.positions[row] else cells.zero_()).split(sizes, dim=1)
        state, past = state.unflatten(1, (w.key_dim, dim)), past.unflatten(1, (-1, taps.shape[2]))
        for at in range(row, row := row + count):
            seen = torch.cat([past, inputs[at, :, None]], dim=1)
            mixed, past = functional.silu((seen * taps).sum(1, keepdim=True)), seen[:, 1:]
            q, k, v = mixed.split([w.key_dim, w.key_dim, dim], dim=2)
            q, k = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
            state = state * decays[at, :, None, None]
            state = state + k.mT * ((v - k @ state) * strengths[at, :, None, None])
            out[at] = (q @ state)[:, 0] * w.key_dim**-0.5
        cells = torch.cat([state.flatten(1), past.flatten(1)], dim=1)
        cache.cells[table[columns], slots, : sum(sizes)] = cells
    out = functional.rms_norm(out, [dim], w.norm, w.eps).flatten(1)
    return (out * functional.silu(x[:, channels:].float())).to(x.dtype)

"""Caches and batches to try the ops on."""

import torch

from engine._ops.operands import Batch, StateCache


def unwritten_cache(ops, specs, blocks):
    """Full of NaN, as a slot that was never written must never reach a result."""
    caches = ops.allocate_cache(specs, blocks)
    for cache in caches:
        for each in [cache.cells] if isinstance(cache, StateCache) else [cache.keys, cache.values]:
            each.fill_(torch.nan)
    return caches


def mixed_steps(tables, frequencies, longest=300):
    """Four steps of three sequences, as streams and as prompts."""
    done = [0, 0, 0]
    for counts in [(1, 17, min(255, longest)), (1, 1, 2), (31, 1, longest), (1, 1, 1)]:
        positions = torch.cat([torch.arange(n) + at for n, at in zip(counts, done, strict=True)])
        done = [n + at for n, at in zip(counts, done, strict=True)]
        sequences = torch.arange(3).repeat_interleave(torch.tensor(counts))
        angles = torch.rand(len(positions), frequencies) * 7
        yield Batch(positions.int(), sequences.int(), tables.int(), angles.cos(), angles.sin())

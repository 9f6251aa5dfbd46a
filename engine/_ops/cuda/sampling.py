"""Launches sampling, which neither sorts the vocabulary nor waits for the host.

A row's logits are cut into chunks. Its k best tokens lie within the k chunks whose maxima are best,
so only those are searched. Top-k, top-p and min-p then become one floor on a token's weight. A draw
finds its chunk first, by the chunks' summed weights, and then its token within that chunk.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine._ops.cuda import sampling_kernels as kernels
from engine._ops.sampling import LogitAdjustments


def sample(logits: Tensor, param_table: Tensor, tables: LogitAdjustments) -> Tensor:
    """Compute `Kernels.sample`."""
    num_rows, vocab_size = logits.shape
    num_chunks = cdiv(vocab_size, kernels.CHUNK.value)
    scores = logits.new_empty(num_rows, num_chunks, kernels.CHUNK.value, dtype=torch.float32)
    # This holds each chunk's maximum, until `weigh` replaces that with its summed weight.
    by_chunk = scores.new_empty(num_rows, num_chunks)
    floors = scores.new_empty(num_rows)
    tokens = logits.new_empty(num_rows, dtype=torch.int32)
    chunk_grid = (num_rows, cdiv(num_chunks, kernels.AT_ONCE.value))

    kernels.adjust[chunk_grid](
        scores=scores,
        maxima=by_chunk,
        params=param_table,
        CHUNKS=num_chunks,
        logits=logits,
        counts=tables.counts,
        biases=tables.biases,
        masks=tables.masks,
        SIZE=vocab_size,
    )
    best = _best_scores(scores, by_chunk)
    kernels.find_floor[num_rows,](
        scores, floors, param_table, num_chunks, best, vocab_size, num_warps=16
    )
    kernels.weigh[chunk_grid](scores, floors, param_table, num_chunks, best, by_chunk)
    kernels.draw[num_rows,](
        scores, floors, param_table, num_chunks, best, by_chunk, tokens, next_power_of_2(num_chunks)
    )
    return tokens


def _best_scores(scores: Tensor, maxima: Tensor) -> Tensor:
    """Return the `BEST` highest scores of each row, in descending order."""
    _, num_chunks, chunk_size = scores.shape
    best_chunks = maxima.topk(min(kernels.BEST.value, num_chunks), sorted=False).indices
    candidates = scores.gather(1, best_chunks[..., None].expand(-1, -1, chunk_size))
    best: Tensor = candidates.flatten(1).topk(kernels.BEST.value).values
    return best

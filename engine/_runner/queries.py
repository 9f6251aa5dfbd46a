"""Reads hidden states and log-probabilities at any rows of a step, on a CPU or a GPU.

Embeddings, reranking and prompt log-probabilities need these. The scheduler thread runs this.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine._models.decoder import Decoder
from engine._ops.device import DeviceOps
from engine._pooling.pooler import HiddenStateQuery, QueryResult

_MAX_LOGITS = 1 << 24  # This many are computed at once. A whole step's could take gigabytes.

# Queries with the same number of targets in a row, and the same `top`, are computed as one batch.
_ResultShape = tuple[int, int]


def read_queries(
    decoder: Decoder, ops: DeviceOps, hidden_states: Tensor, queries: Sequence[HiddenStateQuery]
) -> Callable[[], list[QueryResult]]:
    """Queue the work without waiting. Call the returned function once the device has done it."""
    batches: defaultdict[_ResultShape, list[HiddenStateQuery]] = defaultdict(list)
    locations: list[tuple[_ResultShape, slice]] = []  # Each query has these rows of that batch.
    for query in queries:
        num_targets = 0 if query.targets is None else query.targets.shape[1]
        shape = (num_targets, query.top)
        first_row = sum(len(earlier.rows) for earlier in batches[shape])
        locations.append((shape, slice(first_row, first_row + len(query.rows))))
        batches[shape].append(query)

    host_tensors: dict[_ResultShape, list[Tensor]] = {}
    for shape, batch in batches.items():
        host_tensors[shape] = [
            tensor.to("cpu", non_blocking=True)
            for tensor in _compute_batch(decoder, ops, hidden_states, batch)
        ]

    def read() -> list[QueryResult]:
        results = []
        for shape, rows in locations:
            results.append([tensor[rows].numpy() for tensor in host_tensors[shape]])
        return results

    return read


def _compute_batch(
    decoder: Decoder, ops: DeviceOps, hidden_states: Tensor, queries: list[HiddenStateQuery]
) -> list[Tensor]:
    """Return the arrays that `HiddenStateQuery` describes, for all these queries' rows in order."""
    row_ranges = [np.arange(query.rows.start, query.rows.stop) for query in queries]
    rows = ops.send(np.concatenate(row_ranges))
    targets = [query.targets for query in queries if query.targets is not None]
    if not targets:
        return [hidden_states[rows].float()]

    rows_per_chunk = max(1, _MAX_LOGITS // decoder.vocabulary)
    num_top = min(queries[0].top, decoder.vocabulary)
    row_chunks = rows.split(rows_per_chunk)
    target_chunks = ops.send(np.concatenate(targets)).split(rows_per_chunk)
    scored_chunks = [
        _score_targets(decoder.logits(hidden_states[chunk_rows]), chunk_targets, num_top)
        for chunk_rows, chunk_targets in zip(row_chunks, target_chunks, strict=True)
    ]
    token_ids, logprobs, ranks = zip(*scored_chunks, strict=True)
    return [torch.cat(token_ids), torch.cat(logprobs), torch.cat(ranks)]


def _score_targets(logits: Tensor, targets: Tensor, num_top: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets and top tokens, their log-probabilities, and the first target's rank."""
    all_logprobs = logits.log_softmax(-1, dtype=torch.float32)
    token_ids = torch.cat([targets, all_logprobs.topk(num_top).indices], 1)
    logprobs = all_logprobs.gather(1, token_ids)
    num_likelier = (all_logprobs > logprobs[:, :1]).sum(1, dtype=torch.int32)
    return token_ids, logprobs, num_likelier + 1

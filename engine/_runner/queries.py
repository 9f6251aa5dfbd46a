"""Reads hidden states and log-probabilities at any rows of a step, on either kind of device."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine._models.decoder import Decoder
from engine._ops.device import DeviceOps
from engine._pooling.pooler import HiddenStateQuery, QueryResult

_MOST_LOGITS = 1 << 24  # at once; those of a whole step could take gigabytes


def read_queries(
    decoder: Decoder, ops: DeviceOps, states: Tensor, queries: Sequence[HiddenStateQuery]
) -> Callable[[], list[QueryResult]]:
    """Queues the work without waiting. Call the result once the device has done it."""
    alike: defaultdict[tuple[int, int], list[HiddenStateQuery]] = defaultdict(list)
    places = []
    for query in queries:
        kind = (0 if query.targets is None else query.targets.shape[1], query.top)
        first = sum(len(other.rows) for other in alike[kind])
        places.append((kind, slice(first, first + len(query.rows))))
        alike[kind].append(query)
    fetched = {
        kind: [each.to("cpu", non_blocking=True) for each in _read(decoder, ops, states, group)]
        for kind, group in alike.items()
    }
    return lambda: [[each[rows].numpy() for each in fetched[kind]] for kind, rows in places]


def _read(
    decoder: Decoder, ops: DeviceOps, states: Tensor, queries: list[HiddenStateQuery]
) -> list[Tensor]:
    rows = ops.send(
        np.concatenate([np.arange(each.rows.start, each.rows.stop) for each in queries])
    )
    if not (targets := [each.targets for each in queries if each.targets is not None]):
        return [states[rows].float()]
    most, top = max(1, _MOST_LOGITS // decoder.vocabulary), min(queries[0].top, decoder.vocabulary)
    pieces = zip(rows.split(most), ops.send(np.concatenate(targets)).split(most), strict=True)
    scored = [_scores(decoder.logits(states[some]), wanted, top) for some, wanted in pieces]
    return [torch.cat(column) for column in zip(*scored, strict=True)]


def _scores(logits: Tensor, targets: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    values = logits.log_softmax(-1, dtype=torch.float32)
    tokens = torch.cat([targets, values.topk(top).indices], 1)
    chosen = values.gather(1, tokens)
    return tokens, chosen, (values > chosen[:, :1]).sum(1, dtype=torch.int32) + 1

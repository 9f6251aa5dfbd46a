"""Samples a whole batch on the device. The host draws the random numbers, one from each request's
own generator, so a seed gives what it gives on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine._sampling.sampler import Sample, Sampler

Send = Callable[[NDArray[Any]], Tensor]


class Draw:
    """Queues its work without waiting. Reading it is the step's one wait."""

    def __init__(self, logits: Tensor, samplers: list[Sampler], send: Send) -> None:
        self._counts = [sampler.params.logprobs for sampler in samplers]
        self._errors: dict[int, Exception] = {}
        raw = logits = logits.float()
        if any(sampler.adjusts for sampler in samplers):
            logits = raw.clone()
            for place, sampler in enumerate(samplers):
                try:
                    if sampler.adjusts:
                        sampler.adjust(logits[place], send)
                except ValueError as error:  # its grammar ran past a limit
                    self._errors[place] = error
        tops, tokens = logits.max(-1)
        if not all(sampler.greedy for sampler in samplers):
            tokens = _draw(logits - tops[:, None], tokens, samplers, send)
        self.tokens = tokens
        columns = [tops[:, None], tokens[:, None]]
        if wanted := [count for count in self._counts if count is not None]:
            logprobs = raw.log_softmax(-1)
            likeliest = logprobs.topk(min(max(wanted), raw.shape[1])).indices
            columns += [likeliest, logprobs.gather(1, torch.cat([tokens[:, None], likeliest], 1))]
        self._host = torch.cat(columns, 1).to("cpu", non_blocking=True)  # ids are exact in fp32
        self._done = torch.cuda.Event() if logits.is_cuda else None
        if self._done is not None:
            self._done.record()

    def read(self) -> list[Sample | Exception]:
        if self._done is not None:
            self._done.synchronize()
        return [self._sample(place, *row) for place, row in enumerate(self._host.tolist())]

    def _sample(self, place: int, top: float, *rest: float) -> Sample | Exception:
        if place in self._errors:
            return self._errors[place]
        if not math.isfinite(top):
            return FloatingPointError("the model's logits are not finite")
        count, half = self._counts[place], len(rest) // 2
        pairs = [(int(token), value) for token, value in zip(rest, rest[half:], strict=False)]
        return Sample(int(rest[0]), [] if count is None else pairs[: count + 1])


def _draw(shifted: Tensor, best: Tensor, samplers: list[Sampler], send: Send) -> Tensor:
    """As `Sampler` draws: top-k, then top-p, then min-p, then the running sum in id order."""
    size = shifted.shape[1]
    table = np.array([_settings(sampler, size) for sampler in samplers])
    temperature, top_k, top_p, floor, random = send(table).T[..., None]
    weights = (shifted / temperature.float()).exp()
    if (table[:, 1] < size).any() or (table[:, 2] < 1).any():
        ordered = weights.sort(descending=True).values
        least = ordered.gather(1, top_k.long() - 1)
        sums = (ordered * (ordered >= least)).cumsum(1, dtype=torch.float64)
        last = torch.searchsorted(sums, top_p * sums[:, -1:]).clamp(max=size - 1)
        floor = floor.maximum(torch.where(top_p < 1, ordered.gather(1, last), least))
    sums = (weights * (weights >= floor)).cumsum(1, dtype=torch.float64)
    drawn = torch.searchsorted(sums, random * sums[:, -1:], right=True).clamp(max=size - 1)
    return torch.where(random[:, 0] < 0, best, drawn[:, 0])


def _settings(sampler: Sampler, size: int) -> tuple[float, ...]:
    if sampler.greedy:
        return 1, size, 1, 0, -1
    params = sampler.params
    top_k = params.top_k if params.top_k and 0 < params.top_k < size else size
    top_p = 1 if params.top_p is None else params.top_p
    return params.temperature or 1, top_k, top_p, params.min_p or 0, sampler.random.random()

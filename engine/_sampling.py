"""Picks a token from one row of logits.

In numpy: on a CPU its argmax, exp and partition are many times faster than torch's.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine._params import SamplingParams

Logits = NDArray[np.float32]


class Sampler:
    """One request's random state and penalties. A seed gives the same tokens in any batch."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._params = params
        self._random = np.random.default_rng(None if params.seed is None else params.seed % 2**64)
        self._prompt = np.unique(prompt)
        self._generated: Counter[int] = Counter()
        bias = params.logit_bias or {}
        self._bias = np.array(list(bias), int), np.array(list(bias.values()), np.float32)

    def sample(self, logits: Logits) -> int:
        logits = self._adjust(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):  # argmax points at a NaN if there is one
            raise FloatingPointError("the model's logits are not finite")
        temperature = self._params.temperature
        if temperature is None or temperature > 1e-5:
            token = self._draw(np.exp((logits - logits[token]) / np.float32(temperature or 1)))
        self._generated[token] += 1
        return token

    def _adjust(self, logits: Logits) -> Logits:
        params = self._params
        repetition = params.repetition_penalty or 1
        if repetition == 1 and not (
            params.logit_bias or params.presence_penalty or params.frequency_penalty
        ):
            return logits
        logits = logits.copy()
        logits[self._bias[0]] += self._bias[1]
        generated = np.fromiter(self._generated, int)
        if repetition != 1:
            seen = np.concatenate([self._prompt, generated])
            scores = logits[seen]
            logits[seen] = np.where(scores > 0, scores / repetition, scores * repetition)
        counts = np.fromiter(self._generated.values(), np.float32)
        logits[generated] -= params.presence_penalty + params.frequency_penalty * counts
        return logits

    def _draw(self, weights: Logits) -> int:
        """Top-k, then top-p, then min-p, as in `transformers`. The largest weight is 1."""
        params = self._params
        floor = 0.0
        if params.top_k and 0 < params.top_k < len(weights):
            floor = np.partition(weights, -params.top_k)[-params.top_k]
        if params.top_p is not None and params.top_p < 1:
            kept = weights[weights >= floor] if floor else weights
            total = kept.sum(dtype=np.float64)
            # Those under this bound add up to less than the tail, so they need no sorting.
            bound = min(1, (1 - params.top_p) * total / len(kept)) / 2
            ordered = np.sort(kept[kept >= bound])[::-1]
            last = np.searchsorted(ordered.cumsum(dtype=np.float64), params.top_p * total)
            floor = ordered[min(last, len(ordered) - 1)]
        floor = max(floor, params.min_p or 0)
        tokens = np.flatnonzero(weights >= floor) if floor else None
        sums = (weights if tokens is None else weights[tokens]).cumsum(dtype=np.float64)
        index = np.searchsorted(sums, self._random.random() * sums[-1], side="right")
        return int(index if tokens is None else tokens[index])


def log_probabilities(logits: Logits, token: int, count: int) -> list[tuple[int, float]]:
    """The chosen token and then the `count` likeliest, each with its log-probability."""
    shifted = logits - logits.max()
    scale = np.log(np.exp(shifted).sum())
    count = min(count, len(logits))
    top = np.argpartition(logits, -count)[-count:].tolist() if count else []
    top.sort(key=lambda candidate: (-logits[candidate], candidate))
    return [(candidate, float(shifted[candidate] - scale)) for candidate in (token, *top)]

"""Picks a token from one row of logits.

In numpy: on a CPU its argmax, exp and partition are many times faster than torch's.
"""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine._api.params import SamplingParams
from engine._sampling.grammar import Grammar

Logits = NDArray[np.float32]


class Sample(NamedTuple):
    token: int
    logprobs: list[tuple[int, float]]  # the token's own, then the likeliest; if asked for


class Sampler:
    """One request's random state and penalties. A seed gives the same tokens in any batch."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        stop_tokens: Set[int] = frozenset(),
        grammar: Grammar | None = None,
    ) -> None:
        self.params = params
        self.greedy = params.temperature is not None and params.temperature <= 1e-5
        self.random = np.random.default_rng(None if params.seed is None else params.seed % 2**64)
        self._grammar = grammar
        self._stop_tokens = np.array(sorted(stop_tokens), int)
        self._prompt = np.unique(prompt)
        self._generated: Counter[int] = Counter()
        self._repetition = params.repetition_penalty or 1
        self._penalises = bool(params.presence_penalty or params.frequency_penalty)
        bias = params.logit_bias or {}
        self._bias = np.array(list(bias), int), np.array(list(bias.values()), np.float32)

    @property
    def needs_history(self) -> bool:
        """Whether its next choice must wait until it has accepted the last."""
        return bool(self._grammar or self._repetition != 1 or self._penalises or self._too_short())

    @property
    def adjusts(self) -> bool:
        return self.needs_history or bool(self.params.logit_bias)

    def _too_short(self) -> bool:
        least = self.params.min_tokens
        return least > 0 and self._generated.total() < least

    def choose(self, raw: Logits) -> Sample:
        logits = self.adjust(raw.copy(), np.asarray) if self.adjusts else raw
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):  # argmax points at a NaN if there is one
            raise FloatingPointError("the model's logits are not finite")
        if not self.greedy:
            temperature = np.float32(self.params.temperature or 1)
            token = self._draw(np.exp((logits - logits[token]) / temperature))
        count = self.params.logprobs
        return Sample(token, [] if count is None else log_probabilities(raw, token, count))

    def accept(self, token: int) -> bool:
        """Whether the token completes the grammar."""
        self._generated[token] += 1
        if self._grammar is None:
            return False
        self._grammar.accept(token)
        return self._grammar.complete

    def adjust(self, logits: Any, put: Callable[[NDArray[Any]], Any]) -> Any:
        """In place, on an array or a tensor. `put` takes an array to where the logits are."""
        params = self.params
        logits[put(self._bias[0])] += put(self._bias[1])
        generated = np.fromiter(self._generated, int)
        if (repetition := self._repetition) != 1:
            seen = put(np.union1d(self._prompt, generated))
            scores = logits[seen]
            logits[seen] = scores.clip(min=0) / repetition + scores.clip(max=0) * repetition
        if self._penalises:
            counts = np.fromiter(self._generated.values(), np.float32)
            logits[put(generated)] -= put(
                params.presence_penalty + params.frequency_penalty * counts
            )
        if self._grammar is not None:
            logits[put(self._grammar.banned())] = -np.inf
        if self._too_short():  # finite, in case a grammar allows nothing else
            logits[put(self._stop_tokens)] -= 1e30
        return logits

    def _draw(self, weights: Logits) -> int:
        """Top-k, then top-p, then min-p, as in `transformers`. The largest weight is 1."""
        params = self.params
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
        index = np.searchsorted(sums, self.random.random() * sums[-1], side="right")
        return int(index if tokens is None else tokens[index])


def log_probabilities(logits: Logits, token: int, count: int) -> list[tuple[int, float]]:
    """The chosen token and then the `count` likeliest, each with its log-probability."""
    shifted = logits - logits.max()
    scale = np.log(np.exp(shifted).sum())
    count = min(count, len(logits))
    top = np.argpartition(logits, -count)[-count:].tolist() if count else []
    top.sort(key=lambda candidate: (-logits[candidate], candidate))
    return [(candidate, float(shifted[candidate] - scale)) for candidate in (token, *top)]

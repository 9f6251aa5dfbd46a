"""Pools a prompt that gets no reply, into its embedding or into the answer to a yes-no question.

The scheduler thread fills these poolers, and the caller reads them once the sequence has finished.
"""

import numpy as np
from numpy.typing import NDArray

from engine._pooling.pooler import HiddenStateQuery, Pooler, QueryResult
from engine._sampling.sampler import non_finite_logits_error

_MIN_NORM = 1e-12  # This keeps a vector of zeros from being divided by zero.


class EmbeddingPooler(Pooler):
    """Pools a prompt's final hidden states, in one of sentence-transformers' modes."""

    def __init__(self, length: int, mode: str) -> None:
        if mode == "lasttoken":
            super().__init__(start=length - 1, end=length)
        elif mode == "cls":
            super().__init__(start=0, end=1)
        else:
            super().__init__(start=0, end=length)
        self._mode = mode
        self._num_tokens = self.end - self.start
        self._num_pooled_tokens = 0
        # This is the maximum so far in the mode "max", and the sum so far in every other mode.
        self._pooled: NDArray[np.float64] = np.array(-np.inf if mode == "max" else 0.0)

    def query(self, rows: range) -> HiddenStateQuery:
        """Ask for the rows' final hidden states."""
        return HiddenStateQuery(rows)

    def take(self, result: QueryResult) -> bool:
        """Pool the hidden states, and return whether they were the last."""
        [states] = result
        if not np.isfinite(states).all():
            raise non_finite_logits_error()
        if self._mode == "weightedmean":
            # A token's weight is its position, counted from 1.
            first_weight = self._num_pooled_tokens + 1
            weights = np.arange(first_weight, first_weight + len(states), dtype=np.float32)
            states = states * weights[:, None]
        if self._mode == "max":
            self._pooled = np.maximum(self._pooled, states.max(0))
        else:
            self._pooled = self._pooled + states.sum(0, dtype=np.float64)
        self._num_pooled_tokens += len(states)
        return self._num_pooled_tokens == self._num_tokens

    def vector(self, dimensions: int | None, normalize: bool) -> NDArray[np.float32]:
        """Return the embedding, cut to its first `dimensions` before it is normalised."""
        vector = self._pooled[:dimensions] / self._divisor()
        if normalize:
            vector = vector / max(float(np.linalg.norm(vector)), _MIN_NORM)
        return np.asarray(vector, np.float32)

    def _divisor(self) -> float:
        """Return the number by which this mode divides the pooled states."""
        num_tokens = self._num_tokens
        if self._mode == "mean":
            return num_tokens
        if self._mode == "mean_sqrt_len_tokens":
            return float(num_tokens**0.5)
        if self._mode == "weightedmean":
            return num_tokens * (num_tokens + 1) / 2
        return 1


class YesNoPooler(Pooler):
    """Compares the tokens `yes` and `no` as continuations of a prompt.

    Afterwards, `logit` is by how much the logit of `yes` is higher than that of `no`.
    """

    def __init__(self, length: int, yes: int, no: int) -> None:
        super().__init__(start=length - 1, end=length)
        self._targets = np.array([[yes, no]])
        self.logit = 0.0

    def query(self, rows: range) -> HiddenStateQuery:
        """Ask for the log-probabilities of the two tokens."""
        return HiddenStateQuery(rows, targets=self._targets)

    def take(self, result: QueryResult) -> bool:
        """Set `logit` from the only result."""
        logprobs = result[1]
        [[yes_logprob, no_logprob]] = logprobs.tolist()
        logit = yes_logprob - no_logprob
        if not np.isfinite(logit):
            raise non_finite_logits_error()
        self.logit = logit
        return True

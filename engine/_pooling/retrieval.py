"""The poolers of a prompt that gets no reply: its embedding, or the answer to a yes or no."""

import numpy as np
from numpy.typing import NDArray

from engine._pooling.pooler import HiddenStateQuery, Pooler, QueryResult
from engine._sampling.sampler import not_finite


class EmbeddingPooler(Pooler):
    """Pools a prompt's final hidden states, in one of sentence-transformers' modes."""

    def __init__(self, length: int, mode: str) -> None:
        start, end = {"lasttoken": (length - 1, length), "cls": (0, 1)}.get(mode, (0, length))
        super().__init__(start, end)
        self._mode, self._count, self._taken = mode, end - start, 0
        self._pooled: NDArray[np.float64] = np.array(-np.inf if mode == "max" else 0.0)

    def query(self, rows: range) -> HiddenStateQuery:
        return HiddenStateQuery(rows)

    def take(self, result: QueryResult) -> bool:
        [states], first = result, self._taken
        if not np.isfinite(states).all():
            raise not_finite()
        self._taken += len(states)
        if self._mode == "weightedmean":
            states = states * np.arange(first + 1, self._taken + 1, dtype=np.float32)[:, None]
        if self._mode == "max":
            self._pooled = np.maximum(self._pooled, states.max(0))
        else:
            self._pooled = self._pooled + states.sum(0, dtype=np.float64)
        return self._taken == self._count

    def vector(self, dimensions: int | None, normalize: bool) -> NDArray[np.float32]:
        n = self._count
        divisors = {"mean": n, "mean_sqrt_len_tokens": n**0.5, "weightedmean": n * (n + 1) / 2}
        vector = self._pooled[:dimensions] / divisors.get(self._mode, 1)
        length = max(float(np.linalg.norm(vector)), 1e-12) if normalize else 1
        return np.asarray(vector / length, np.float32)


class YesNoPooler(Pooler):
    """`logit` is by how much the next token's logit is higher for `yes` than for `no`."""

    def __init__(self, length: int, yes: int, no: int) -> None:
        super().__init__(length - 1, length)
        self._targets, self.logit = np.array([[yes, no]]), 0.0

    def query(self, rows: range) -> HiddenStateQuery:
        return HiddenStateQuery(rows, self._targets)

    def take(self, result: QueryResult) -> bool:
        [[yes, no]] = result[1].tolist()
        if not np.isfinite(logit := yes - no):
            raise not_finite()
        self.logit = logit
        return True

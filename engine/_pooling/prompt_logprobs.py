"""The log-probability of each token of a prompt, given those before it."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from engine._api.results import Logprob
from engine._models.tokenizer import Tokenizer
from engine._pooling.pooler import HiddenStateQuery, Pooler, QueryResult
from engine._sampling.sampler import not_finite


class PromptLogprobs(Pooler):
    """`logprobs` has an entry for each token. The first follows nothing, so it is certain."""

    def __init__(self, prompt: Sequence[int], top: int, tokenizer: Tokenizer) -> None:
        super().__init__(0, len(prompt) - 1)
        self._prompt, self._top = prompt, top

        @cache  # the likeliest tokens are much the same at every place
        def spelling(token: int) -> tuple[str, bytes]:
            data = tokenizer.token_bytes(token)
            return data.decode(errors="replace"), data

        self._spelling = spelling
        self.logprobs = [Logprob(prompt[0], *spelling(prompt[0]), 0.0)]

    def query(self, rows: range) -> HiddenStateQuery:
        following = self._prompt[self.start + 1 : self.start + 1 + len(rows)]
        return HiddenStateQuery(rows, np.array(following)[:, None], self._top)

    def take(self, result: QueryResult) -> bool:
        if np.isnan(result[1]).any():
            raise not_finite()
        for tokens, values, rank in zip(*(each.tolist() for each in result), strict=True):
            own, *others = (
                (token, *self._spelling(token), value)
                for token, value in zip(tokens, values, strict=True)
            )
            top = tuple(Logprob(*other, rank=n) for n, other in enumerate(others, 1))
            self.logprobs.append(Logprob(*own, top, rank))
        return len(self.logprobs) == len(self._prompt)

"""Gathers the log-probability of each token of a prompt. It runs on the scheduler thread."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from engine._api.results import Logprob
from engine._models.tokenizer import Tokenizer
from engine._pooling.pooler import HiddenStateQuery, Pooler, QueryResult
from engine._sampling.sampler import non_finite_logits_error


class PromptLogprobs(Pooler):
    """Scores each token of a prompt, given those before it, along with the `top` likeliest there.

    `logprobs` ends up with an entry for each token. The first follows nothing, so it is certain.
    """

    def __init__(self, prompt: Sequence[int], top: int, tokenizer: Tokenizer) -> None:
        super().__init__(start=0, end=len(prompt) - 1)
        self._prompt = prompt
        self._num_top = top

        @cache  # The likeliest tokens are much the same at every position.
        def spell(token: int) -> tuple[str, bytes]:
            data = tokenizer.token_bytes(token)
            return data.decode(errors="replace"), data

        self._spell = spell
        self.logprobs = [self._logprob(prompt[0], 0.0)]

    def query(self, rows: range) -> HiddenStateQuery:
        """Ask each row about the prompt token that follows it."""
        first = self.start + 1
        next_tokens = np.array(self._prompt[first : first + len(rows)])
        return HiddenStateQuery(rows, targets=next_tokens[:, None], top=self._num_top)

    def take(self, result: QueryResult) -> bool:
        """Append an entry for each row, and return whether the whole prompt has been scored."""
        token_ids, logprobs, ranks = result
        if np.isnan(logprobs).any():
            raise non_finite_logits_error()
        rows = zip(token_ids.tolist(), logprobs.tolist(), ranks.tolist(), strict=True)
        for row_tokens, row_logprobs, rank in rows:
            # Column 0 is the prompt's token, so the column of each other token is its rank.
            top = [
                self._logprob(row_tokens[column], row_logprobs[column], rank=column)
                for column in range(1, len(row_tokens))
            ]
            self.logprobs.append(self._logprob(row_tokens[0], row_logprobs[0], tuple(top), rank))
        return len(self.logprobs) == len(self._prompt)

    def _logprob(
        self, token: int, logprob: float, top: tuple[Logprob, ...] = (), rank: int | None = None
    ) -> Logprob:
        text, data = self._spell(token)
        return Logprob(token_id=token, token=text, bytes=data, logprob=logprob, top=top, rank=rank)

"""The tokens that a request, or the model's generation config, rules out at each position."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams
from engine._models.generation import TokenRules
from engine._models.tokenizer import Tokenizer
from engine._sampling.ngrams import Ngrams, PromptNgrams

Mask = NDArray[np.uint8]  # a bit for each token, the lowest first


class _Words:
    """Banned runs of tokens. A run's last token is banned wherever its others have just come."""

    def __init__(self, words: Iterable[Sequence[int]], vocabulary: int) -> None:
        self._lasts: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *others, last in words:
            if last < vocabulary:
                self._lasts[tuple(others)].append(last)
        self.always = self._lasts.pop((), [])
        self._lengths = sorted(set(map(len, self._lasts)))
        self.longest = max(self._lengths, default=0)

    def banned_after(self, tokens: Sequence[int]) -> list[int]:
        banned: list[int] = []
        for length in self._lengths:
            banned += self._lasts.get(tuple(tokens[-length:]), ())
        return banned


class BanTables:
    """The bans that follow from a request's parameters alone, which all of its replies share.

    A word of `bad_words` is banned with a space before it and without, within the reply. A run of
    the model's `bad_words_ids` may start in the prompt, as in `transformers`.
    """

    def __init__(
        self,
        params: SamplingParams,
        rules: TokenRules,
        tokenizer: Tokenizer,
        vocabulary: int,
    ) -> None:
        spellings = []
        for given in params.bad_words:
            word = given.lstrip() or given
            spellings += [tokenizer.encode(word), tokenizer.encode(f" {word}")]
            spellings.append(tokenizer.encode_inside(word))
        self.request_words = _Words(filter(None, spellings), vocabulary)
        # A single token of the model's is suppressed by a bias, which needs no mask.
        runs = [run for run in rules.bad_words_ids if len(run) > 1]
        self.model_words = _Words(runs, vocabulary)
        self.at_start = [token for token in rules.begin_suppress_tokens if token < vocabulary]
        self.is_empty = not (params.bad_words or params.allowed_token_ids or runs or self.at_start)

        allowed = np.full(vocabulary, not params.allowed_token_ids)
        allowed[list(params.allowed_token_ids or ())] = True
        allowed[self.request_words.always] = False
        self.always = np.packbits(allowed, bitorder="little")
        self.param: str | None = None  # the one to blame if no token is left
        if params.bad_words:
            self.param = "bad_words"
        elif params.allowed_token_ids:
            self.param = "allowed_token_ids"
        _expect_a_token(self.always, self.param)


class Bans:
    """Follows one reply, and says which tokens may come next."""

    def __init__(
        self, tables: BanTables, prompt: Sequence[int], ngrams: PromptNgrams | None
    ) -> None:
        self._tables = tables
        self._reply: list[int] = []
        start = max(0, len(prompt) - tables.model_words.longest)
        self._context = list(prompt[start:])  # the end of the prompt, and then the reply
        self._ngrams = Ngrams(ngrams) if ngrams else None

    def accept(self, token: int) -> None:
        self._reply.append(token)
        self._context.append(token)
        if self._ngrams:
            self._ngrams.accept(token)

    def apply(self, bits: Mask) -> Mask:
        """Return a copy of `bits` without the tokens that may not come next."""
        tables = self._tables
        bits = bits & tables.always
        _clear(bits, tables.request_words.banned_after(self._reply))
        _clear(bits, tables.model_words.banned_after(self._context))
        if not self._reply:
            _clear(bits, tables.at_start)
        _expect_a_token(bits, tables.param)
        if self._ngrams:
            _clear(bits, self._ngrams.banned())
            _expect_a_token(bits, "no_repeat_ngram_size")
        return bits


def _clear(bits: Mask, tokens: list[int]) -> None:
    if tokens:
        ids = np.array(tokens)
        np.bitwise_and.at(bits, ids // 8, ~(1 << ids % 8).astype(np.uint8))


def _expect_a_token(bits: Mask, param: str | None) -> None:
    if not bits.any():
        raise InvalidRequestError("no token is left that the reply may have", param)

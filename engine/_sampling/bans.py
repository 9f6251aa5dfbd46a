"""The tokens that `allowed_token_ids` and `bad_words` rule out."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams
from engine._models.tokenizer import Tokenizer


class Bans:
    """Never changes, so a request's choices share one.

    A word is banned by its last token, once the reply ends in its others. That holds for its
    spellings with a space before it and without.
    """

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._param = "bad_words" if params.bad_words else "allowed_token_ids"
        self._lasts: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in (each.lstrip() or each for each in params.bad_words):
            spellings = [*map(tokenizer.encode, (word, f" {word}")), tokenizer.encode_inside(word)]
            for *others, last in filter(None, spellings):
                self._lasts[tuple(others)] += [last] * (last < vocabulary)
        allowed = np.full(vocabulary, not params.allowed_token_ids)
        allowed[list(params.allowed_token_ids or ())] = True
        allowed[self._lasts.pop((), [])] = False
        self._always = np.packbits(allowed, bitorder="little")
        self._lengths = sorted(set(map(len, self._lasts)))
        self.apply(self._always, [])

    def apply(self, bits: NDArray[np.uint8], reply: Sequence[int]) -> NDArray[np.uint8]:
        """`bits`, one for each token, without those that may not follow the `reply`."""
        bits = bits & self._always
        for length in self._lengths:
            for token in self._lasts.get(tuple(reply[-length:]), ()):
                bits[token // 8] &= 255 ^ 1 << token % 8
        if not bits.any():
            raise InvalidRequestError("no token is left that the reply may have", self._param)
        return bits

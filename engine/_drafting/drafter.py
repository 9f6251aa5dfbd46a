"""Proposes the draft tokens of one reply. It runs on the scheduler thread.

There is no draft model. Tokens come from what a grammar forces, from the model's MTP head, and from
n-gram lookup in the request's `prediction` or in the sequence itself. A wrong draft token costs
time, and changes no token of the reply.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import cycle
from types import MappingProxyType
from typing import NamedTuple

from engine._grammars.grammar import Grammar


class Source(Enum):
    """Where a draft token comes from."""

    GRAMMAR = auto()
    HEAD = auto()  # the model's MTP head
    PREDICTION = auto()
    CONTEXT = auto()  # the prompt and the reply so far


_MAX_NGRAM = 16
# Each source's draft tokens fall into grades, whose acceptance rates are learnt separately. This
# gives the grade of an n-gram match, by its length.
_NGRAM_GRADES = (0, 1, 2, 3, 4, 4, 4, 4, 5, 5, 5, 5, 5, 5, 5, 5, 6)
_FORCED_GRADE = 0  # The grammar allows no other token.
_LIKELY_GRADE = 1  # The grammar forces the text, but it could be split into other tokens.
# These are the acceptance rates of each grade, until a reply shows otherwise.
_PRIOR_RATES = MappingProxyType(
    {
        Source.GRAMMAR: (1.0, 0.8),
        Source.HEAD: (0.8,),
        Source.PREDICTION: (0.1, 0.5, 0.75, 0.85, 0.9, 0.95, 0.97),
        Source.CONTEXT: (0.0, 0.15, 0.35, 0.5, 0.65, 0.8, 0.93),
    }
)
_PRIOR_WEIGHT = 5  # A prior counts as this many observations.
_MAX_WEIGHT = 32  # A rate is an average of about this many recent observations.
# Whenever the head is not asked, its rate moves this far back to its prior, so that it is retried.
_HEAD_RECOVERY = 0.005
_HOPELESS_CHANCE = 0.1


class DraftToken(NamedTuple):
    """A proposed token. `chance` is that of its being accepted, with all those before it."""

    token: int
    chance: float
    source: Source
    grade: int


class _Match(NamedTuple):
    """An earlier occurrence of the sequence's last tokens, and what followed it there."""

    rate: float
    source: Source
    length: int
    continuation: Iterable[str]


def as_text(tokens: Iterable[int]) -> str:
    """Return a character for each token, so that `str.find` searches them without an index."""
    return "".join(map(chr, tokens))


class Drafter:
    """Proposes tokens for one reply, and learns how often each kind of proposal is right.

    It learns from all of its proposals, also from those that no step had a row for.
    """

    def __init__(self, prediction: str = "") -> None:
        """Take the tokens of the request's `prediction`, as `as_text` gives them."""
        self._prediction = prediction
        self._prediction_position = 0  # The reply has followed the prediction up to here.
        self._text = ""  # the sequence's tokens, from `as_text`
        self._proposed: list[DraftToken] = []  # These were to follow that text.
        self._head_position = 0
        self._head_token = 0
        self._rates = {source: list(rates) for source, rates in _PRIOR_RATES.items()}
        self._num_observations = Counter[tuple[Source, int]]()

    @property
    def head_rate(self) -> float:
        """The share of the MTP head's draft tokens that are accepted."""
        return self._rates[Source.HEAD][0]

    def suggest(self, position: int, token: int) -> None:
        """Record the MTP head's draft token for that position."""
        self._head_position = position
        self._head_token = token

    def propose(
        self, token_ids: list[int], max_tokens: int, grammar: Grammar | None
    ) -> list[DraftToken]:
        """Return tokens that may follow `token_ids`, all of which the grammar has accepted."""
        self._learn(token_ids[len(self._text) :])
        self._proposed = []
        chance = 1.0
        for token, source, grade in self._continuation(grammar):
            chance *= self._rates[source][grade]
            self._proposed.append(DraftToken(token, chance, source, grade))
            if len(self._proposed) >= max_tokens or chance < _HOPELESS_CHANCE:
                break
        return self._proposed

    def _learn(self, new_tokens: Sequence[int]) -> None:
        """Compare the tokens that came with the last proposal, and update the rates."""
        self._text += as_text(new_tokens)
        for token, draft in zip(new_tokens, self._proposed, strict=False):
            self._num_observations[draft.source, draft.grade] += 1
            weight = self._num_observations[draft.source, draft.grade] + _PRIOR_WEIGHT
            rates = self._rates[draft.source]
            observed = 1.0 if token == draft.token else 0.0
            rates[draft.grade] += (observed - rates[draft.grade]) / min(weight, _MAX_WEIGHT)
            if token != draft.token:
                break

    def _continuation(self, grammar: Grammar | None) -> Iterator[tuple[int, Source, int]]:
        """Yield tokens with their sources and grades: the grammar's or the head's, then a match."""
        lead = []
        if grammar is not None:
            forced, likely = grammar.forced()
            lead += [(token, Source.GRAMMAR, _FORCED_GRADE) for token in forced]
            lead += [(token, Source.GRAMMAR, _LIKELY_GRADE) for token in likely]
        if self._head_position != len(self._text):
            prior = _PRIOR_RATES[Source.HEAD][0]
            self._rates[Source.HEAD][0] += _HEAD_RECOVERY * (prior - self.head_rate)
        elif not lead and self._look_up(self._text).rate < self.head_rate:
            lead = [(self._head_token, Source.HEAD, 0)]
        yield from lead

        match = self._look_up(self._text + as_text(token for token, _, _ in lead))
        for length, character in enumerate(match.continuation, match.length):
            yield ord(character), match.source, _NGRAM_GRADES[min(length, _MAX_NGRAM)]

    def _look_up(self, text: str) -> _Match:
        """Return the better match for the end of the text: in the prediction, or in itself."""
        tail = text[-_MAX_NGRAM:]
        length, end = _longest_match(text, tail, lambda ngram: text.rfind(ngram, 0, -1))
        rate = self._rates[Source.CONTEXT][_NGRAM_GRADES[length]]

        predicted_length, position = _longest_match(self._prediction, tail, self._find_predicted)
        if predicted_length > 2:
            self._prediction_position = position
        predicted_rate = self._rates[Source.PREDICTION][_NGRAM_GRADES[predicted_length]]
        if predicted_length and position < len(self._prediction) and predicted_rate >= rate:
            continuation = _characters_from(self._prediction, position)
            return _Match(predicted_rate, Source.PREDICTION, predicted_length, continuation)
        if length == 0:
            return _Match(rate, Source.CONTEXT, 0, "")
        # A continuation that reaches the end of the text has found a loop, so it goes round again.
        return _Match(rate, Source.CONTEXT, length, cycle(_characters_from(text, end)))

    def _find_predicted(self, ngram: str) -> int:
        """Return where the prediction has this n-gram, by preference ahead of the reply, or -1."""
        index = self._prediction.find(ngram, max(0, self._prediction_position - len(ngram)))
        if index < 0:
            return self._prediction.find(ngram)
        return index


def _characters_from(text: str, start: int) -> Iterator[str]:
    """Yield the text from `start` on, without copying it."""
    for index in range(start, len(text)):
        yield text[index]


def _longest_match(text: str, tail: str, find: Callable[[str], int]) -> tuple[int, int]:
    """Return the length of the longest end of `tail` that is in the text, and where it ends."""
    length = 0
    end = 0
    while length < len(tail):
        start = find(tail[-length - 1 :])
        if start < 0:
            break
        length += 1
        end = start + length
        while length < min(len(tail), end) and text[end - 1 - length] == tail[-1 - length]:
            length += 1
    return length, end

"""Guesses how a reply goes on. A wrong guess costs time, and changes no token."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import cycle
from types import MappingProxyType
from typing import NamedTuple

from engine._grammars.grammar import Grammar


class Source(Enum):
    GRAMMAR = auto()
    HEAD = auto()  # the model's own, for multi-token prediction
    PREDICTION = auto()
    CONTEXT = auto()  # the prompt and the reply so far


_LONGEST_MATCH = 16
# The grade of a match, by its length in tokens.
_GRADES = (0, 1, 2, 3, *[4] * 4, *[5] * 8, 6)
# How often a guess of each grade is right, until a reply shows otherwise.
_PRIORS = MappingProxyType(
    {
        Source.GRAMMAR: (1.0, 0.8),
        Source.HEAD: (0.8,),
        Source.PREDICTION: (0.1, 0.5, 0.75, 0.85, 0.9, 0.95, 0.97),
        Source.CONTEXT: (0.0, 0.15, 0.35, 0.5, 0.65, 0.8, 0.93),
    }
)
_PRIOR_WEIGHT, _MEMORY = 5, 32  # guesses
_RECOVERY = 0.005  # of the head's rate towards its prior, for each token that it is not asked for
_HOPELESS = 0.1


class DraftToken(NamedTuple):
    token: int
    chance: float  # that it is right, and all those before it too
    source: Source
    grade: int


def as_text(tokens: Iterable[int]) -> str:
    """A character for each token, so that `str.find` searches them, and no index is kept."""
    return "".join(map(chr, tokens))


class Drafter:
    """One reply's. It learns from all of its guesses, also from those that no step had room for."""

    def __init__(self, prediction: str = "") -> None:
        """`prediction` comes from `as_text`."""
        self._prediction, self._followed = prediction, 0  # as far as the reply has matched it
        self._text = ""
        self._guesses: list[DraftToken] = []  # of what follows that text
        self._suggested = (0, 0)  # the head's latest: a position and a token
        self._rates = {source: list(rates) for source, rates in _PRIORS.items()}
        self._tries = Counter[tuple[Source, int]]()

    @property
    def head_rate(self) -> float:
        return self._rates[Source.HEAD][0]

    def suggest(self, position: int, token: int) -> None:
        self._suggested = position, token

    def guess(self, tokens: list[int], most: int, grammar: Grammar | None) -> list[DraftToken]:
        """What follows the known `tokens`, all of which the `grammar` has seen."""
        self._learn(tokens[len(self._text) : -1 if tokens[-1] < 0 else None])
        self._guesses, chance = [], 1.0
        for token, source, grade in self._continuation(grammar):
            chance *= self._rates[source][grade]
            self._guesses.append(DraftToken(token, chance, source, grade))
            if len(self._guesses) >= most or chance < _HOPELESS:
                break
        return self._guesses

    def _learn(self, tokens: Sequence[int]) -> None:
        self._text += as_text(tokens)
        for token, (guessed, _, source, grade) in zip(tokens, self._guesses, strict=False):
            self._tries[source, grade] += 1
            rates, weight = self._rates[source], self._tries[source, grade] + _PRIOR_WEIGHT
            rates[grade] += ((token == guessed) - rates[grade]) / min(weight, _MEMORY)
            if token != guessed:
                break

    def _continuation(self, grammar: Grammar | None) -> Iterator[tuple[int, Source, int]]:
        sure, likely = grammar.forced() if grammar else ((), ())
        own = [(token, Source.GRAMMAR, 0) for token in sure]
        own += [(token, Source.GRAMMAR, 1) for token in likely]
        position, token = self._suggested
        if position != len(self._text):
            self._rates[Source.HEAD][0] += _RECOVERY * (_PRIORS[Source.HEAD][0] - self.head_rate)
        elif not own and self._look_up(self._text)[0] < self.head_rate:
            own = [(token, Source.HEAD, 0)]
        yield from own
        _, source, length, rest = self._look_up(self._text + as_text(each[0] for each in own))
        for extra, character in enumerate(rest):
            yield ord(character), source, _GRADES[min(length + extra, _LONGEST_MATCH)]

    def _look_up(self, text: str) -> tuple[float, Source, int, Iterable[str]]:
        """The better of two matches of the text's end: its rate and length, and what followed."""
        prediction, tail = self._prediction, text[-_LONGEST_MATCH:]

        def ahead(part: str) -> int:
            at = prediction.find(part, max(0, self._followed - len(part)))
            return at if at >= 0 else prediction.find(part)

        length, end = _longest_match(text, tail, lambda part: text.rfind(part, 0, -1))
        rate = self._rates[Source.CONTEXT][_GRADES[length]]
        predicted, place = _longest_match(prediction, tail, ahead)
        if predicted > 2:
            self._followed = place
        other = self._rates[Source.PREDICTION][_GRADES[predicted]]
        if predicted and place < len(prediction) and other >= rate:
            return other, Source.PREDICTION, predicted, _from(prediction, place)
        # A match that reaches the end has found a loop.
        return rate, Source.CONTEXT, length, cycle(_from(text, end) if length else "")


def _from(text: str, start: int) -> Iterator[str]:
    return map(text.__getitem__, range(start, len(text)))


def _longest_match(text: str, tail: str, find: Callable[[str], int]) -> tuple[int, int]:
    """How much of the end of `tail` can be found in the text, and where it ends there."""
    length = end = 0
    while length < len(tail) and (at := find(tail[-length - 1 :])) >= 0:
        length, end = length + 1, at + length + 1
        while length < min(len(tail), end) and text[end - 1 - length] == tail[-1 - length]:
            length += 1
    return length, end

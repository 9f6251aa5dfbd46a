"""Separates tool calls from text while a reply arrives."""

import uuid

import msgspec

from engine import Output
from frontends._openai.tools import BEFORE_ARGUMENTS, BEFORE_NAME, CLOSING, TAG, Offer

# A reply goes round these states, and each ends at its mark. The grammar sees to that. Two of the
# marks hold a line break, so no JSON string can contain them.
_TEXT, _NAME, _ARGUMENTS = range(3)
_MARKS = (TAG + BEFORE_NAME, BEFORE_ARGUMENTS, CLOSING)


class Piece(msgspec.Struct, frozen=True):
    """More arguments of the call `index`. Only its first piece has the name and the id."""

    index: int
    arguments: str
    name: str | None = None
    id: str | None = None


class CallParser:
    """Gives the same text and calls wherever the reply is split. Without an offer, all is text."""

    def __init__(self, offer: Offer | None) -> None:
        self._offer = offer
        self._state = _TEXT
        self._held = ""
        self.calls = 0

    @property
    def between_calls(self) -> bool:
        return self._state == _TEXT

    def feed(self, output: Output) -> tuple[str, list[Piece]]:
        """The new text, which comes before any call, and one piece for each call that grew."""
        if self._offer is None:
            return output.text, []
        self._held += output.text
        text, name, pieces = "", None, []
        while True:
            taken, found = self._take(last=output.finish_reason is not None)
            if self._state == _TEXT:
                # Where only a call can come, this is the start of one that was cut off.
                text += "" if self.calls or self._offer.required else taken
            elif self._state == _NAME:
                name = taken
                self.calls += found
            elif name:
                pieces.append(Piece(self.calls - 1, taken, name, f"call_{uuid.uuid4().hex[:24]}"))
            elif taken:
                pieces.append(Piece(self.calls - 1, taken))
            if not found:
                return text, pieces
            self._state = (self._state + 1) % len(_MARKS)

    def _take(self, last: bool) -> tuple[str, bool]:
        """What is sure to come before the state's mark, and whether the mark has come too."""
        held, mark = self._held, _MARKS[self._state]
        before, found, after = held.partition(mark)
        if found:
            self._held = after
            return before.rstrip(), True
        if self._state == _NAME:
            return "", False
        started = next(n for n in range(len(mark), -1, -1) if held.endswith(mark[:n]))
        # At the very end, a start of a mark is taken as written, unless it holds the line break.
        if not last or "\n" in mark[:started]:
            before = held[: len(held) - started].rstrip()
        self._held = held[len(before) :]
        return before, False

"""Separates tool calls from text while a reply arrives. The grammar has seen to their form."""

import uuid

import msgspec

from engine import Output
from frontends._server.tool_calls.cursor import Cursor, Steps
from frontends._server.tool_calls.format import Offer


class Piece(msgspec.Struct, frozen=True):
    """More arguments of the call `index`, as JSON. Only its first piece has the name and the id."""

    index: int
    arguments: str
    name: str | None = None
    id: str | None = None


class CallParser:
    """Gives the same text and calls wherever the reply is split. Without an offer, all is text."""

    def __init__(self, offer: Offer | None) -> None:
        self.calls = 0
        self.between_calls = True
        self._cursor = Cursor()
        self._steps = self._read(offer) if offer else None
        self._in_text = not (offer and offer.required)
        self._text = ""
        self._grown: dict[int, tuple[str | None, list[str]]] = {}

    def feed(self, output: Output) -> tuple[str, list[Piece]]:
        """The new text, which comes before any call, and one piece for each call that grew."""
        if self._steps is None:
            return output.text, []
        self._cursor.extend(output.text)
        next(self._steps)
        if self._in_text and output.finish_reason:
            return self._text + self._cursor.unread, []
        text = self._text.rstrip()  # white space before a call is part of the call
        self._text = self._text[len(text) :]
        grown, self._grown = self._grown, {}
        return text, [
            Piece(index, "".join(pieces), name, name and f"call_{uuid.uuid4().hex[:24]}")
            for index, (name, pieces) in grown.items()
        ]

    def _read(self, offer: Offer) -> Steps[None]:
        form, cursor = offer.format, self._cursor
        heads = {head % each.name: each for each in offer.functions for head in form.heads}
        openings = (form.tag + form.first, *(form.first + head for head in heads if form.end_tag))
        if offer.required or offer.answer:
            opening = yield from cursor.take(*openings)
            if opening is None:
                yield from cursor.relay(self._write_text, "\0")  # which JSON cannot hold
        else:
            opening = yield from cursor.relay(self._write_text, *openings)
        self._in_text = False
        function = heads.get(str(opening).removeprefix(form.first))
        while True:
            function = function or heads[(yield from cursor.until(*heads))[1]]
            self._grown[self.calls] = function.name, []
            self.calls, self.between_calls = self.calls + 1, False
            yield from form.read(cursor, function, self._write_arguments)
            function, self.between_calls = None, True

    def _write_text(self, text: str) -> None:
        self._text += text

    def _write_arguments(self, text: str) -> None:
        if text:
            self._grown.setdefault(self.calls - 1, (None, []))[1].append(text)

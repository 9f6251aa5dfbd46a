"""Separates tool calls from text while a reply arrives. The grammar has seen to their form."""

import uuid

import msgspec

from engine import Output
from frontends._server.tool_calls.cursor import Cursor, Steps
from frontends._server.tool_calls.format import CallFormat, Offer


class CallDelta(msgspec.Struct, frozen=True):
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
        self._opening = ""  # It has been read, and is text unless a function's name follows.
        self._grown: dict[int, tuple[str | None, list[str]]] = {}

    def feed(self, output: Output) -> tuple[str, list[CallDelta]]:
        """The new text, which comes before any call, and one piece for each call that grew."""
        if self._steps is None:
            return output.text, []
        self._cursor.extend(output.text)
        next(self._steps)
        if self._in_text and output.finish_reason:
            return self._text + self._opening + self._cursor.unread, []
        text = self._text.rstrip()  # white space before a call is part of the call
        self._text = self._text[len(text) :]
        grown, self._grown = self._grown, {}
        return text, [
            CallDelta(index, "".join(pieces), name, name and f"call_{uuid.uuid4().hex[:24]}")
            for index, (name, pieces) in grown.items()
        ]

    def _read(self, offer: Offer) -> Steps[None]:
        form, cursor = offer.format, self._cursor
        functions = {each.name + form.after_name: each for each in offer.functions}
        leads = [first + start for first in form.firsts for start in form.starts]
        openings = [form.tag + lead for lead in leads]
        if form.end_tag:
            openings += leads
        names = sorted(functions)
        name = yield from self._read_text(openings, names, anywhere=not offer.answer)
        self._in_text = False
        while True:
            function = functions[name]
            self._grown[self.calls] = function.name, []
            self.calls += 1
            self.between_calls = False
            yield from cursor.take(form.before_arguments)
            yield from form.read(cursor, function, self._write_arguments)
            self.between_calls = True
            name = yield from self._read_next_name(form, names)

    def _read_text(self, openings: list[str], names: list[str], anywhere: bool) -> Steps[str]:
        """Read up to the end of the first call's name, and return that name.

        An opening that no name follows is text. Unless a call may begin `anywhere`, a reply that
        does not start with one is all text.
        """
        cursor = self._cursor
        while True:
            if anywhere:
                opening = yield from cursor.relay(self._write_text, *openings)
            else:
                opening = (yield from cursor.take(*openings)) or ""
            self._opening = opening
            name = (yield from cursor.take_sorted(names)) if opening else None
            self._opening = ""
            if name:
                return name
            self._write_text(opening)
            while not anywhere:
                self._write_text(cursor.take_all())
                yield

    def _read_next_name(self, form: CallFormat, names: list[str]) -> Steps[str]:
        """Read past the end of one call, and the start of the next up to the end of its name."""
        joints = [between + start for between in form.between for start in form.starts]
        joints.sort(key=len, reverse=True)
        while True:
            yield from self._cursor.until(*joints)
            yield from self._cursor.take(" ")  # which may be left out of a joint
            name = yield from self._cursor.take_sorted(names)
            if name:
                return name

    def _write_text(self, text: str) -> None:
        self._text += text

    def _write_arguments(self, text: str) -> None:
        if text:
            self._grown.setdefault(self.calls - 1, (None, []))[1].append(text)

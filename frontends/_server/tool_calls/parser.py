r"""Separates tool calls from text while a reply streams in.

A parser belongs to one choice, and runs where that choice's outputs are written: on the event loop,
or in a worker thread for a large output. It checks nothing, as the grammar has done that.

For example, in Qwen's JSON format, with the function `zoom` on offer:

    chunk                            text     deltas
    Look.\n<tool                     Look.    none
    _call>\n{"name": "zo                      none
    om", "arguments": {"area": "to            index 0, name zoom, arguments {"area": "to
    p"}}\n</tool_call>                        index 0, arguments p"}

After the first chunk, `<tool` is held back as it may start the tag, and so is the line break, as
white space before a call belongs to the call. After the second, the tag is still held back. Had
the name become `zone`, which is not on offer, all that was held would have come out as text. The
third chunk completes the name, so the call begins, and its arguments then stream as they arrive.
"""

import uuid

import msgspec

from engine import Output
from frontends._server.tool_calls.cursor import Cursor, Parsing
from frontends._server.tool_calls.format import CallFormat, Function, Offer


class CallDelta(msgspec.Struct, frozen=True):
    """More of the JSON arguments of the call `index`. Only its first delta has a name and an id."""

    index: int
    arguments: str
    name: str | None = None
    id: str | None = None


class CallParser:
    """A streaming parser of one reply, which gives the same text and calls however it is split.

    Without an offer, the whole reply is text.
    """

    def __init__(self, offer: Offer | None) -> None:
        self.num_calls = 0
        # The text between and after the calls is set here by the last output, and is not streamed.
        self.text_after_calls = ""
        self._later_text: list[str] = []
        self._in_later_text = False
        self._in_arguments = False
        self._in_text = offer is None or not offer.required
        self._cursor = Cursor()
        self._parsing = self._read_reply(offer) if offer else None
        # This opening has been consumed, and is text unless a function's name follows.
        self._pending_opening = ""
        # These hold what has been parsed and not yet returned. The dicts are by a call's index.
        self._new_text = ""
        self._new_names: dict[int, str] = {}
        self._new_arguments: dict[int, list[str]] = {}

    @property
    def has_complete_calls(self) -> bool:
        """Return whether the reply has calls, and the last one's arguments have ended."""
        return self.num_calls > 0 and not self._in_arguments

    def feed(self, output: Output) -> tuple[str, list[CallDelta]]:
        """Return the new text, which precedes any call, and one delta for each call that grew."""
        if self._parsing is None:
            return output.text, []
        self._cursor.extend(output.text)
        next(self._parsing)
        if self._in_text and output.finish_reason:
            # No call can follow any more, so all that was held back is text.
            return self._new_text + self._pending_opening + self._cursor.unread, []
        if output.finish_reason:
            self._finish_later_text()
        # White space before a call is part of the call, so it is held back.
        text = self._new_text.rstrip()
        self._new_text = self._new_text[len(text) :]
        return text, self._take_deltas()

    def _finish_later_text(self) -> None:
        if self._in_later_text and "".join(self._later_text).strip():
            self._later_text.append(self._pending_opening + self._cursor.unread)
        self.text_after_calls = "".join(self._later_text).strip()

    def _take_deltas(self) -> list[CallDelta]:
        deltas = []
        for index, chunks in self._new_arguments.items():
            name = self._new_names.pop(index, None)
            call_id = f"call_{uuid.uuid4().hex[:24]}" if name else None
            deltas.append(CallDelta(index, "".join(chunks), name=name, id=call_id))
        self._new_arguments.clear()
        return deltas

    def _read_reply(self, offer: Offer) -> Parsing[None]:
        """Read the text, and then one call after another. This never returns."""
        call_format = offer.format
        # Here a name includes the mark that ends it, so that no name starts with another.
        functions = {
            function.name + call_format.after_name: function for function in offer.functions
        }
        names = sorted(functions)
        # An opening is all that precedes the first call's name.
        openings = [call_format.tag + lead for lead in call_format.leads()]
        if call_format.end_tag:
            openings += call_format.leads()

        if offer.answer:
            name = yield from self._read_answer_or_first_name(openings, names)
        else:
            name = yield from self._read_text_and_first_name(openings, names)
        self._in_text = False
        while True:
            yield from self._read_arguments(call_format, functions[name])
            name = yield from self._read_next_name(call_format, openings, names)

    def _read_text_and_first_name(self, openings: list[str], names: list[str]) -> Parsing[str]:
        """Read any text, and then through the first call's name. Return that name."""
        while True:
            opening = yield from self._cursor.stream_until(self._write_text, *openings)
            name = yield from self._read_name_after(opening, names)
            if name:
                return name

    def _read_answer_or_first_name(self, openings: list[str], names: list[str]) -> Parsing[str]:
        """Return the first call's name if the reply starts with a call. Else all of it is text."""
        opening = yield from self._cursor.take(*openings)
        if opening:
            name = yield from self._read_name_after(opening, names)
            if name:
                return name
        while True:
            self._write_text(self._cursor.take_all())
            yield

    def _read_name_after(self, opening: str, names: list[str]) -> Parsing[str | None]:
        """Return the name that follows an opening. If none does, write the opening as text."""
        self._pending_opening = opening
        name = yield from self._cursor.take_sorted(names)
        self._pending_opening = ""
        if not name:
            self._write_text(opening)
        return name

    def _read_arguments(self, call_format: CallFormat, function: Function) -> Parsing[None]:
        """Begin a call of the function whose name was just read, and read its arguments."""
        self._new_names[self.num_calls] = function.name
        self._new_arguments[self.num_calls] = []
        self.num_calls += 1
        self._in_arguments = True
        yield from self._cursor.take(call_format.before_arguments)
        yield from call_format.read_arguments(self._cursor, function, self._write_arguments)
        self._in_arguments = False

    def _read_next_name(
        self, call_format: CallFormat, openings: list[str], names: list[str]
    ) -> Parsing[str]:
        """Read the end of one call and any text, and return the name of the next call."""
        marks = [
            between_calls + before_name
            for between_calls in call_format.between_calls
            for before_name in call_format.before_name
        ]
        if not call_format.is_list:
            # The arguments' reader may have consumed the start of the call's closing mark.
            closing = call_format.after_arguments
            endings = [closing[start:] for start in range(len(closing))]
            yield from self._cursor.take(*endings)
            if call_format.end_tag:
                yield from self._cursor.take(call_format.end_tag)
            marks += openings
            self._in_later_text = True
        # Of those that match at one position, the longest must win.
        marks.sort(key=len, reverse=True)
        while True:
            opening = yield from self._cursor.stream_until(self._write_later_text, *marks)
            self._pending_opening = opening
            # The separator "," may have matched before the space of ", " arrived.
            if call_format.is_list:
                yield from self._cursor.take(" ")
            name = yield from self._cursor.take_sorted(names)
            self._pending_opening = ""
            if name:
                self._in_later_text = False
                return name
            self._write_later_text(opening)

    def _write_later_text(self, text: str) -> None:
        if self._in_later_text:
            self._later_text.append(text)

    def _write_text(self, text: str) -> None:
        self._new_text += text

    def _write_arguments(self, text: str) -> None:
        if text:
            self._new_arguments.setdefault(self.num_calls - 1, []).append(text)

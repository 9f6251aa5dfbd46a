"""Reads values in the notations that are close to JSON, and writes them as JSON.

These are parts of `CallParser`, and run wherever it is fed. They check nothing, as the grammar has
already constrained the text.
"""

import json
from collections.abc import Callable
from types import MappingProxyType

from frontends._server.tool_calls.cursor import Cursor, Parsing
from frontends._server.tool_calls.format import Function

Write = Callable[[str], None]

# Templates print earlier calls with Python's literals, so models write those as well as JSON's.
PYTHON_LITERALS = MappingProxyType({"True": "true", "False": "false", "None": "null"})
_WORD = r"""[^\s"<:=,{}\[\]()]+"""
BARE_KEY = f"{_WORD}( {_WORD})*"
_PUNCTUATION_AS_JSON = MappingProxyType(
    {"{": "{", "}": "}", "[": "[", "]": "]", ")": "}", ",": ", ", ":": ": ", "=": ": "}
)


def quoted(text: str) -> str:
    """Return the text as a string literal that is valid both in JSON and in a Lark grammar."""
    # JSON allows a raw DEL character, but llguidance needs it escaped.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def read_json_arguments(cursor: Cursor, function: Function, write: Write) -> Parsing[None]:
    """Read one call's arguments, which are a JSON object."""
    return read_value(cursor, write)


def read_value(
    cursor: Cursor, write: Write, quote: str = '"', opened: bool = False, end: str | None = None
) -> Parsing[None]:
    """Read through the mark `end`, or without one, through the bracket that closes an object.

    If `opened` is set, the object's opening bracket has been consumed already. For example,
    `area="top", full=True)` is then written as `{"area": "top", "full": true}`.
    """
    marks = [quote, *_PUNCTUATION_AS_JSON]
    if end:
        marks.append(end)
    depth = 0
    if opened:
        depth = 1
        write("{")
    while True:
        word, mark = yield from cursor.read_until(*marks)
        word = word.strip()
        if word and mark in (":", "="):
            write(quoted(word))  # The word is a bare key.
        elif word:
            write(PYTHON_LITERALS.get(word, word))

        if mark == end:
            return
        if mark == quote:
            if quote == '"':
                yield from _read_json_string(cursor, write)
            else:
                yield from read_bare_string(cursor, write, quote)
            continue

        write(_PUNCTUATION_AS_JSON[mark])
        if mark in "{[":
            depth += 1
        elif mark in "}])":
            depth -= 1
        if depth == 0 and not end:
            return


def read_bare_string(cursor: Cursor, write: Write, *ends: str) -> Parsing[None]:
    """Read a string that has no escapes, through the first of `ends`, and write it escaped."""

    def write_escaped(chunk: str) -> None:
        write(quoted(chunk)[1:-1])

    write('"')
    yield from cursor.stream_until(write_escaped, *ends)
    write('"')


def _read_json_string(cursor: Cursor, write: Write) -> Parsing[None]:
    """Copy a JSON string whose opening quote has been consumed."""
    write('"')
    while True:
        # An escaped quote or backslash is a mark too, so that it is not taken for the end.
        mark = yield from cursor.stream_until(write, '"', '\\"', "\\\\")
        write(mark)
        if mark == '"':
            return

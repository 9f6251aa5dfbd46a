"""Reads values in the notations that are close to JSON, and writes them as JSON."""

import json
from collections.abc import Callable
from types import MappingProxyType

from frontends._server.tool_calls.cursor import Cursor, Steps
from frontends._server.tool_calls.format import Function

Write = Callable[[str], None]

# Templates print earlier calls with Python's words, so models write either.
PYTHON_WORDS = MappingProxyType({"True": "true", "False": "false", "None": "null"})
_WORD = r"""[^\s"<:=,{}\[\]()]+"""
BARE_KEY = f"{_WORD}( {_WORD})*"
_SIGNS = MappingProxyType(
    {"{": "{", "}": "}", "[": "[", "]": "]", ")": "}", ",": ", ", ":": ": ", "=": ": "}
)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # for llguidance


def read_json(text: Cursor, function: Function, write: Write) -> Steps[None]:
    return read_value(text, write)


def read_value(
    text: Cursor, write: Write, quote: str = '"', opened: bool = False, end: str | None = None
) -> Steps[None]:
    """Up to `end`, or else an object's last bracket. Its first is read already if `opened`."""
    depth, marks = int(opened), (quote, *_SIGNS, *filter(None, [end]))
    write("{" * opened)
    while True:
        word, mark = yield from text.until(*marks)
        if word := word.strip():
            write(quoted(word) if mark in ":=" else PYTHON_WORDS.get(word, word))
        if mark == end:
            return
        if mark == quote:
            yield from _read_escaped(text, write) if quote == '"' else read_bare(text, write, quote)
            continue
        write(_SIGNS[mark])
        depth += (mark in "{[") - (mark in "}])")
        if not (depth or end):
            return


def read_bare(text: Cursor, write: Write, *ends: str) -> Steps[None]:
    """A string that has no escapes."""
    write('"')
    yield from text.relay(lambda piece: write(quoted(piece)[1:-1]), *ends)
    write('"')


def _read_escaped(text: Cursor, write: Write) -> Steps[None]:
    write('"')
    while (mark := (yield from text.relay(write, '"', '\\"', "\\\\"))) != '"':
        write(mark)
    write(mark)

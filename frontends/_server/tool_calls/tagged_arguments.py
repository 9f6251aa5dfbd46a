"""Reads arguments whose keys and values stand between tags, and writes them as JSON.

Strings are bare, so only the schema tells 5 from "5". Objects and arrays are JSON. This is a part
of `CallParser`, and runs wherever that is fed.
"""

from contextlib import suppress

import msgspec

from frontends._server.tool_calls.cursor import Cursor, Parsing
from frontends._server.tool_calls.format import Function, Notation
from frontends._server.tool_calls.schema import type_of, types_of_key
from frontends._server.tool_calls.values import (
    PYTHON_LITERALS,
    Write,
    quoted,
    read_bare_string,
    read_value,
)


def tagged_notation(*, before_key: str, after_key: str, after_value: str) -> Notation:
    """Return the notation that has these tags around each key and value."""
    return Notation(
        opening="",
        closing="",
        before_key=before_key,
        after_key=after_key,
        separator="",
        bare_key=r"[^<>\n]+",
        quotes=("", after_value),
        after_value=after_value,
        inner=Notation(),
    )


def read_tagged_arguments(
    notation: Notation, end_mark: str, cursor: Cursor, function: Function, write: Write
) -> Parsing[None]:
    """Read one call's arguments, through `end_mark`."""
    write("{")
    separator = ""
    while True:
        _, mark = yield from cursor.read_until(notation.before_key, end_mark)
        if mark == end_mark:
            break
        key, _ = yield from cursor.read_until(notation.after_key)
        write(f"{separator}{quoted(key)}: ")
        separator = ", "
        types = types_of_key(function, key)
        yield from _read_tagged_value(cursor, write, types, notation.after_value)
    write("}")


def _read_tagged_value(cursor: Cursor, write: Write, types: set[str], end: str) -> Parsing[None]:
    """Read a value that has one of the JSON `types`, through the mark `end`."""
    if "string" not in types:
        yield from read_value(cursor, write, end=end)
        return
    if "null" in types:
        null_literal = yield from cursor.take("null" + end, "None" + end)
        if null_literal:
            write("null")
            return
    # After a string, the grammar lets the model leave out a line break that starts the mark.
    ends = (end, end.lstrip())
    if types <= {"string", "null"}:
        yield from read_bare_string(cursor, write, *ends)
    else:
        # The type depends on the whole value, so this one cannot be streamed.
        text, _ = yield from cursor.read_until(*ends)
        write(_as_json(text, types))


def _as_json(text: str, types: set[str]) -> str:
    """Return the text as a JSON string, unless it reads as a value of another of `types`."""
    literal = PYTHON_LITERALS.get(text, text)
    with suppress(ValueError, RecursionError):
        json_type = type_of(msgspec.json.decode(literal))
        is_allowed = json_type in types or (json_type == "integer" and "number" in types)
        if is_allowed and json_type != "string":
            return literal
    return quoted(text)

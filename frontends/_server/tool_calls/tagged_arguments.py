"""Reads arguments whose keys and values stand between tags, and writes them as JSON.

Strings are bare, so only the schema tells 5 from "5". Objects and arrays are JSON.
"""

from contextlib import suppress

import msgspec

from frontends._server.tool_calls.cursor import Cursor, Steps
from frontends._server.tool_calls.format import Function, Notation
from frontends._server.tool_calls.schema import type_of, types_of_key
from frontends._server.tool_calls.values import PYTHON_WORDS, Write, quoted, read_bare, read_value


def tagged(before_key: str, after_key: str, after_value: str) -> Notation:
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


def read_tagged(
    notation: Notation, last: str, text: Cursor, function: Function, write: Write
) -> Steps[None]:
    """Read one call's arguments, up to the mark `last`."""
    end = notation.after_value
    ends = (end, end.lstrip())
    write("{")
    separator = ""
    while (yield from text.until(notation.before_key, last))[1] != last:
        key, _ = yield from text.until(notation.after_key)
        write(f"{separator}{quoted(key)}: ")
        separator = ", "
        types = types_of_key(function, key)
        if "string" not in types:
            yield from read_value(text, write, end=end)
        elif "null" in types and (yield from text.take("null" + end, "None" + end)):
            write("null")
        elif types <= {"string", "null"}:
            yield from read_bare(text, write, *ends)
        else:
            write(_as_one_of(types, (yield from text.until(*ends))[0]))
    write("}")


def _as_one_of(types: set[str], text: str) -> str:
    """Return the text as a JSON string, unless it reads as another of `types`."""
    written = PYTHON_WORDS.get(text, text)
    with suppress(ValueError, RecursionError):
        kind = type_of(msgspec.json.decode(written))
        if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
            return written
    return quoted(text)

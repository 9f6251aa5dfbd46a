r"""`<tool_call>\n<function=zoom>\n<parameter=area>\ntop\n</parameter>\n</function>\n</tool_call>`

Strings are bare, so only the schema tells 5 from "5". Objects and arrays are JSON.
"""

from contextlib import suppress

import msgspec

from frontends._server.tool_calls.cursor import Cursor, Steps
from frontends._server.tool_calls.format import Format, Function, Notation
from frontends._server.tool_calls.schema import type_of, types_of_key
from frontends._server.tool_calls.values import PYTHON_WORDS, Write, quoted, read_bare, read_value

_KEY, _END = "<parameter=", "\n</parameter>\n"
_ENDS = (_END, _END.lstrip())


def _read(text: Cursor, function: Function, write: Write) -> Steps[None]:
    write("{")
    separator = ""
    while (yield from text.until(_KEY, "</function>"))[1] == _KEY:
        key, _ = yield from text.until(">\n")
        write(f"{separator}{quoted(key)}: ")
        separator, types = ", ", types_of_key(function, key)
        if "string" not in types:
            yield from read_value(text, write, end=_END)
        elif "null" in types and (yield from text.take("null" + _END, "None" + _END)):
            write("null")
        elif types <= {"string", "null"}:
            yield from read_bare(text, write, *_ENDS)
        else:
            write(_as_one_of(types, (yield from text.until(*_ENDS))[0]))
    write("}")


def _as_one_of(types: set[str], text: str) -> str:
    """A string, unless it reads as another of `types`."""
    with suppress(ValueError, RecursionError):
        kind = type_of(msgspec.json.decode(written := PYTHON_WORDS.get(text, text)))
        if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
            return written
    return quoted(text)


FORMAT = Format(
    tag="<tool_call>",
    first="\n",
    heads=("<function=%s>\n",),
    notation=Notation(
        opening="",
        closing="",
        before_key=_KEY,
        after_key=">\n",
        separator="",
        bare_key=r"[^<>\n]+",
        quotes=("", _END),
        after_value=_END,
        inner=Notation(),
    ),
    tail="</function>\n</tool_call>",
    between=("\n<tool_call>\n",),
    read=_read,
)

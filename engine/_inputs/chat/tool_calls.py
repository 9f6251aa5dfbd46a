"""Reads a message's tool calls into the form that templates expect. It runs in a text worker."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec

from engine._api.errors import checked
from engine._inputs.chat.content import ToolCall
from engine._inputs.chat.unknown_keys import UnknownKeys

_MAX_NAME_LENGTH = 4096  # A template may print a call's name again for each result.
_MAX_PARSED_LENGTH = 1 << 18  # Longer arguments stay a string, as parsing holds the GIL.
_CALL_KEYS = ("id", "type", "index")


class _Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(max_length=_MAX_NAME_LENGTH)]
    arguments: str | dict[str, Any] | None = None


def read_tool_calls(
    tool_calls: list[dict[str, Any]] | None,
    function_call: dict[str, Any] | None,
    where: str,
    keys: UnknownKeys,
) -> Iterator[ToolCall]:
    """Yield a message's calls one by one, so that each is measured before the next is parsed."""
    for index, raw_call in enumerate(tool_calls or ()):
        yield _read_call(raw_call, f"{where}.tool_calls[{index}]", keys)
    if function_call:
        function = _read_function(function_call, f"{where}.function_call", keys)
        yield {"type": "function", "function": function}


def _read_call(raw_call: dict[str, Any], where: str, keys: UnknownKeys) -> ToolCall:
    checked(raw_call.get("type"), Literal["function"] | None, f"{where}.type")
    if "name" in raw_call and "function" not in raw_call:
        # `transformers` also takes a call that has its function's fields directly in it.
        function = _read_function(raw_call, where, keys, other_keys=_CALL_KEYS)
    else:
        keys.check(raw_call, ("function", *_CALL_KEYS), where)
        function = _read_function(raw_call.get("function"), f"{where}.function", keys)
    call_id = checked(raw_call.get("id"), str | None, f"{where}.id")
    if call_id:
        return {"id": call_id, "type": "function", "function": function}
    return {"type": "function", "function": function}


def _read_function(
    raw_function: Any, where: str, keys: UnknownKeys, other_keys: Sequence[str] = ()
) -> dict[str, Any]:
    """Return a call's name and arguments.

    OpenAI's arguments are a string of JSON, but templates expect the object. A string that cannot
    be parsed stays as it is.
    """
    function: _Function = checked(raw_function, _Function, where)
    keys.check(raw_function, (*_Function.__struct_fields__, *other_keys), where)
    arguments = function.arguments or {}
    if isinstance(arguments, str) and len(arguments) <= _MAX_PARSED_LENGTH:
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"name": function.name, "arguments": arguments}

"""Translates vLLM's kinds of structured output, which each protocol takes under its own names.

It runs on whichever thread reads the request.
"""

from typing import Any

import msgspec

from engine import InvalidRequestError
from frontends._server.tool_calls.values import quoted

# Parsing a schema or building a grammar here holds the GIL, so their text has a limit.
_MAX_CHARACTERS = 1 << 18


def constraint(kind: str, value: Any, param: str) -> dict[str, Any]:
    """Return the `SamplingParams` keywords for a constraint. Errors name the field `param`.

    A JSON schema may be given as a dict or as text.
    """
    if kind == "json_object":
        return {"json_schema": {"type": "object"}} if value else {}
    if not isinstance(value, dict):
        _check_length(kind, value, param)
    match kind:
        case "json":
            return {"json_schema": _parse_schema(value, param)}
        case "regex" | "grammar":
            return {kind: value}
        case "choice":
            if not value:
                raise InvalidRequestError("needs at least one choice", param)
            alternatives = " | ".join(map(quoted, value))
            return {"grammar": f"start: {alternatives}"}
    raise InvalidRequestError("is not supported", param)


def _check_length(kind: str, value: Any, param: str) -> None:
    length = len(value)
    if kind == "choice":
        length += sum(map(len, value))
    if length > _MAX_CHARACTERS:
        raise InvalidRequestError(f"is longer than {_MAX_CHARACTERS:,} characters", param)


def _parse_schema(schema: dict[str, Any] | str, param: str) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    try:
        return msgspec.json.decode(schema, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequestError(f"is not valid: {str(error)[:200]}", param) from None

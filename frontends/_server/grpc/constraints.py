"""The output constraints of SMG and OpenEngine, which differ only in the names of fields."""

import json
from typing import Any

import msgspec
from llguidance.gbnf_to_lark import any_to_lark

from engine import InvalidRequestError

_MAX_CHARACTERS = 1 << 18  # converting a grammar is pure Python


def constraint(message: Any, oneof: str) -> dict[str, Any]:
    """Keywords for `SamplingParams`."""
    if (kind := message.WhichOneof(oneof)) is None:
        return {}
    value = getattr(message, kind)
    if kind == "json_object":
        return {} if value is False else {"json_schema": {"type": "object"}}
    if (value.ByteSize() if kind == "choice" else len(value)) > _MAX_CHARACTERS:
        raise InvalidRequestError(f"is longer than {_MAX_CHARACTERS:,} characters", kind)
    try:
        if kind == "json_schema":
            return {"json_schema": msgspec.json.decode(value, type=dict[str, Any])}
        if kind == "regex":
            return {"regex": value}
        if kind in ("grammar", "ebnf_grammar"):
            return {"grammar": any_to_lark(value)}
    except Exception as error:  # the grammar's parser raises no narrower kind
        raise InvalidRequestError(f"is not valid: {str(error)[:200]}", kind) from None
    if kind != "choice":
        raise InvalidRequestError("is not supported", kind)
    if not value.choices:
        raise InvalidRequestError("needs at least one choice", kind)
    options = (json.dumps(choice, ensure_ascii=False) for choice in value.choices)
    return {"grammar": f"start: {' | '.join(options)}"}

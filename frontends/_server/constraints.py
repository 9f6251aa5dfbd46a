"""vLLM's kinds of structured output, which every protocol takes under names of its own."""

from typing import Any

import msgspec

from engine import InvalidRequestError
from frontends._server.tool_calls.values import quoted

_MAX_CHARACTERS = 1 << 18  # of text that is parsed or built here, which holds the GIL


def constraint(kind: str, value: Any, param: str) -> dict[str, Any]:
    """Keywords for `SamplingParams`. A JSON schema may be given as text."""
    if kind == "json_object":
        return {"json_schema": {"type": "object"}} if value else {}
    if not isinstance(value, dict):
        size = len(value) + (sum(map(len, value)) if kind == "choice" else 0)
        if size > _MAX_CHARACTERS:
            raise InvalidRequestError(f"is longer than {_MAX_CHARACTERS:,} characters", param)
    match kind:
        case "json" if isinstance(value, dict):
            return {"json_schema": value}
        case "json":
            try:
                return {"json_schema": msgspec.json.decode(value, type=dict[str, Any])}
            except (msgspec.DecodeError, RecursionError) as error:
                raise InvalidRequestError(f"is not valid: {str(error)[:200]}", param) from None
        case "regex" | "grammar":
            return {kind: value}
        case "choice" if value:
            return {"grammar": f"start: {' | '.join(map(quoted, value))}"}
        case "choice":
            raise InvalidRequestError("needs at least one choice", param)
    raise InvalidRequestError("is not supported", param)

"""Reads the structured-output constraint of an SMG or OpenEngine request, in a worker thread.

The two protocols differ only in the names of their fields.
"""

from types import MappingProxyType
from typing import Any

from frontends._server import constraints

_KIND_BY_FIELD = MappingProxyType({"json_schema": "json", "ebnf_grammar": "grammar"})


def read_constraint(message: Any, oneof: str) -> dict[str, Any]:
    """Return the `SamplingParams` keywords for whichever field of `oneof` the message sets."""
    field = message.WhichOneof(oneof)
    if field is None:
        return {}
    value = getattr(message, field)
    if field == "json_object":
        # This is a bool in one protocol, and an empty message in the other.
        value = value is not False
    elif field == "choice":
        value = value.choices
    kind = _KIND_BY_FIELD.get(field, field)
    return constraints.constraint(kind, value, field)

"""The output constraints of SMG and OpenEngine, which differ only in the names of fields."""

from types import MappingProxyType
from typing import Any

from frontends._server import constraints

_KINDS = MappingProxyType({"json_schema": "json", "ebnf_grammar": "grammar"})


def constraint(message: Any, oneof: str) -> dict[str, Any]:
    """Keywords for `SamplingParams`."""
    if (name := message.WhichOneof(oneof)) is None:
        return {}
    value = getattr(message, name)
    if name == "json_object":  # a switch in one protocol, and an empty message in the other
        value = value is not False
    elif name == "choice":
        value = value.choices
    return constraints.constraint(_KINDS.get(name, name), value, name)

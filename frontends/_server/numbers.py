"""Reads numbers from protocols that have only one kind. Any thread may use this module."""

from typing import Any


def whole_numbers(value: Any) -> Any:
    """Return the value with 8 in place of 8.0, at any depth.

    Some languages, and protobuf's `Struct`, hold every number as a double. A number that is too
    large for 64 bits stays a float.
    """
    if isinstance(value, dict):
        return {key: whole_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [whole_numbers(item) for item in value]
    if type(value) is float and value.is_integer() and abs(value) < 2**63:
        return int(value)
    return value

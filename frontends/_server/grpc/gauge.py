"""Measures a protobuf message without building anything."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from engine import InvalidRequestError

_MOST_FIELDS = 250_000  # far more than the lists that a request may hold
# Bytes that protobuf needs at most for a field, and for each byte of a list of numbers.
_FIELD, _NUMBER = 256, 32
_TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_VARINT, _DELIMITED, _FIXED = 0, 2, {1: 8, 5: 4}


def parsed_bytes(data: bytes, kind: type[Message]) -> int:
    """Two bytes can stand for a whole empty message, and the parser holds the GIL throughout.

    Whether `data` is valid is left to the parser, which stops at the first fault.
    """
    at = fields = numbers = 0
    open_messages: list[tuple[int, Any]] = [(len(data), kind.DESCRIPTOR)]
    while at < len(data):
        while at >= open_messages[-1][0]:
            open_messages.pop()
        if (fields := fields + 1) > _MOST_FIELDS:
            raise InvalidRequestError(f"the message has over {_MOST_FIELDS:,} fields")
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            at = _varint(data, at)[1]
        elif tag & 7 != _DELIMITED:
            at += _FIXED.get(tag & 7, 0)
        else:
            length, at = _varint(data, at)
            length = min(length, len(data) - at)
            field = open_messages[-1][1].fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if field and field.message_type:
                open_messages.append((at + length, field.message_type))
            else:
                numbers += length if field and field.type not in _TEXTS else 0
                at += length
    return len(data) + fields * _FIELD + numbers * _NUMBER


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[at : at + 10]:
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
        if byte < 128:
            break
    return value, at

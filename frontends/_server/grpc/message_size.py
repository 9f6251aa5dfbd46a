"""Measures a protobuf message without building anything."""

from functools import cache
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from engine import InvalidRequestError

_MOST_FIELDS = 250_000  # far more than the lists that a request may hold
# Bytes that protobuf needs at most for a field, and for each byte of a list of numbers.
_FIELD, _NUMBER = 256, 32
_BLOCK = 32 << 10  # of protobuf's arena. A longer text gets a block of its own
_TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_WIDTHS = {_FIXED64: 8, _FIXED32: 4}
_WIRE_TYPES = {  # of the types that are no varint
    FieldDescriptor.TYPE_STRING: _DELIMITED,
    FieldDescriptor.TYPE_BYTES: _DELIMITED,
    FieldDescriptor.TYPE_MESSAGE: _DELIMITED,
    FieldDescriptor.TYPE_DOUBLE: _FIXED64,
    FieldDescriptor.TYPE_FIXED64: _FIXED64,
    FieldDescriptor.TYPE_SFIXED64: _FIXED64,
    FieldDescriptor.TYPE_FLOAT: _FIXED32,
    FieldDescriptor.TYPE_FIXED32: _FIXED32,
    FieldDescriptor.TYPE_SFIXED32: _FIXED32,
}


def parsed_bytes(data: bytes, kind: type[Message]) -> int:
    """Two bytes can stand for a whole empty message, and the parser holds the GIL throughout.

    Whether `data` is valid is left to the parser, which stops at the first fault. But it skips
    groups, whose fields are taken here for those of the message around them. So nothing that is
    read inside a message may reach past its end, where it could hide the fields that follow.
    """
    at = num_fields = extra_bytes = 0
    open_messages: list[tuple[int, Any]] = [(len(data), kind.DESCRIPTOR)]
    while open_messages:
        end, descriptor = open_messages[-1]
        if at >= end:
            at = end
            open_messages.pop()
            continue
        num_fields += 1
        if num_fields > _MOST_FIELDS:
            raise InvalidRequestError(f"the message has over {_MOST_FIELDS:,} fields")
        tag, at = _varint(data, at)
        wire_type = tag & 7
        field = descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
        if _is_map_entry(descriptor):
            _check_entry_field(field, wire_type)
        if wire_type == _VARINT:
            at = _varint(data, at)[1]
        elif wire_type != _DELIMITED:
            at += _WIDTHS.get(wire_type, 0)
        else:
            length, at = _varint(data, at)
            length = max(0, min(length, end - at))
            if field and field.message_type:
                open_messages.append((min(at + length, end), field.message_type))
                continue
            extra_bytes += _extra_bytes(field, length)
            at += length
    return len(data) + num_fields * _FIELD + extra_bytes


def _extra_bytes(field: Any, length: int) -> int:
    """Return what a text, a list of numbers or an unknown field needs beyond its own length."""
    if field and field.type not in _TEXTS:
        return length * _NUMBER
    # A text that does not fit in the rest of a block leaves that rest unused.
    unused = length if length <= _BLOCK else 0
    if field and field.number == 1 and _is_map_entry(field.containing_type):
        return length + 2 * unused  # a key is copied again, into the map
    return unused


@cache
def _is_map_entry(descriptor: Any) -> bool:
    return bool(descriptor.GetOptions().map_entry)


def _check_entry_field(field: Any, wire_type: int) -> None:
    """Refuse a field that the parser would not know, and that no encoder writes.

    The parser would encode the whole entry again to keep it, once for each map around it.
    """
    if field is None or wire_type != _WIRE_TYPES.get(field.type, _VARINT):
        raise InvalidRequestError("a map's entry has a field other than its key and value")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 127) << shift
        shift += 7
        at += 1
        if byte < 128:
            break
    return value, at

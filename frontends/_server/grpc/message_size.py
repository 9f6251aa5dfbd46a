"""Bounds the memory that parsing a protobuf message will need. It runs in a worker thread."""

from functools import cache
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from engine import InvalidRequestError

# This is far more than the lists that a request may hold.
_MAX_FIELDS = 250_000
# These bound what protobuf allocates for a field, and for each byte of a packed list of numbers.
_BYTES_PER_FIELD = 256
_BYTES_PER_PACKED_BYTE = 32
# protobuf allocates from an arena, in blocks. A longer string gets a block of its own.
_ARENA_BLOCK_BYTES = 32 << 10
_STRING_TYPES = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_MAP_KEY_NUMBER = 1

# A tag has the wire type in its low three bits, and the field's number in the 29 bits above.
_WIRE_TYPE_BITS = 3
_WIRE_TYPE_MASK = 0b111
_FIELD_NUMBER_MASK = 0x1FFFFFFF
_MAX_VARINT_BYTES = 10

_VARINT = 0
_FIXED64 = 1
_DELIMITED = 2
_FIXED32 = 5
_FIXED_SIZES = {_FIXED64: 8, _FIXED32: 4}
# Every field type that is not listed is a varint.
_WIRE_TYPES = {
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


def parsed_bytes(data: bytes, message_class: type[Message]) -> int:
    """Return an upper bound of the parsed message's memory, or refuse it for too many fields.

    Two bytes can stand for a whole empty message, and the parser holds the GIL throughout. So this
    walks the tags first, without building anything. For example, `0a 02 08 01` is field 1 with a
    length of 2. If the schema makes that field a message, the walk enters it and counts `08 01` as
    a second field. If it is a string, the walk skips its two bytes.

    Whether `data` is valid is left to the parser, which stops at the first fault. But it skips
    groups, whose fields are taken here for those of the message around them. So nothing that is
    read inside a message may reach past its end, where it could hide the fields that follow.
    """
    offset = 0
    num_fields = 0
    extra_bytes = 0
    # This stack has the end offset and the descriptor of each message that the walk is inside.
    open_messages: list[tuple[int, Any]] = [(len(data), message_class.DESCRIPTOR)]
    while open_messages:
        end, descriptor = open_messages[-1]
        if offset >= end:
            offset = end
            open_messages.pop()
            continue

        num_fields += 1
        if num_fields > _MAX_FIELDS:
            raise InvalidRequestError(f"the message has over {_MAX_FIELDS:,} fields")
        tag, offset = _read_varint(data, offset)
        wire_type = tag & _WIRE_TYPE_MASK
        field_number = (tag >> _WIRE_TYPE_BITS) & _FIELD_NUMBER_MASK
        field = descriptor.fields_by_number.get(field_number)
        if _is_map_entry(descriptor):
            _check_entry_field(field, wire_type)

        if wire_type == _VARINT:
            _, offset = _read_varint(data, offset)
        elif wire_type == _DELIMITED:
            length, offset = _read_varint(data, offset)
            length = max(0, min(length, end - offset))
            if field and field.message_type:
                open_messages.append((min(offset + length, end), field.message_type))
            else:
                extra_bytes += _extra_bytes(field, length)
                offset += length
        else:
            offset += _FIXED_SIZES.get(wire_type, 0)
    return len(data) + num_fields * _BYTES_PER_FIELD + extra_bytes


def _extra_bytes(field: Any, length: int) -> int:
    """Return what a string, a packed list or an unknown field needs beyond its own length."""
    if field and field.type not in _STRING_TYPES:
        return length * _BYTES_PER_PACKED_BYTE
    # A string that does not fit in the rest of an arena block leaves that rest unused.
    unused = length if length <= _ARENA_BLOCK_BYTES else 0
    if field and field.number == _MAP_KEY_NUMBER and _is_map_entry(field.containing_type):
        return length + 2 * unused  # A key is copied again, into the map.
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


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset that follows it."""
    value = 0
    shift = 0
    for byte in data[offset : offset + _MAX_VARINT_BYTES]:
        value |= (byte & 0x7F) << shift
        shift += 7
        offset += 1
        if byte < 0x80:
            break
    return value, offset

"""Reading the properties of the primary image of a HEIC or AVIF file, which Pillow hides."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

_MAX_BOXES = 2**15  # In one container. A property's index has 15 bits.
_MAX_ITEMS = 2**16
_VERSION_AND_FLAGS = 4  # Bytes at the start of a full box.


def primary_properties(data: bytes) -> dict[bytes, memoryview]:
    """Return the body of each property by its type. A malformed file has none."""
    with suppress(KeyError, IndexError, struct.error):
        meta = dict(_boxes(dict(_boxes(memoryview(data)))[b"meta"][_VERSION_AND_FLAGS:]))
        primary = int.from_bytes(meta[b"pitm"][_VERSION_AND_FLAGS:][:4])
        tables = dict(_boxes(meta[b"iprp"]))
        properties = list(_boxes(tables[b"ipco"]))
        return dict(properties[index - 1] for index in _indices(tables[b"ipma"], primary) if index)
    return {}


def _boxes(container: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    return islice(_all_boxes(container), _MAX_BOXES)


def _all_boxes(rest: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(rest) >= 8:
        size, kind = struct.unpack_from(">I4s", rest)
        start = 8
        if size == 1:
            [size] = struct.unpack_from(">Q", rest, start)
            start = 16
        size = size or len(rest)
        yield kind, rest[start:size]
        rest = rest[size:]


def _indices(associations: memoryview, item: int) -> list[int]:
    """Return the positions of an item's properties, which count from 1."""
    version, flags, count = struct.unpack_from(">B2xBI", associations)
    entry = struct.Struct(">IB" if version else ">HB")
    code, mask = ("H", 0x7FFF) if flags & 1 else ("B", 0x7F)
    offset = 8
    for _ in range(min(count, _MAX_ITEMS)):
        identifier, length = entry.unpack_from(associations, offset)
        indices = struct.Struct(f">{length}{code}")
        offset += entry.size
        if identifier == item:
            return [index & mask for index in indices.unpack_from(associations, offset)]
        offset += indices.size
    return []

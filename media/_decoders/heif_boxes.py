"""Reading the properties of the primary image of a HEIC or AVIF file, which Pillow hides.

Such a file is a tree of boxes. In its `meta` box, `pitm` names the primary item, `iprp/ipco` lists
all properties, and `iprp/ipma` says which of them each item has. This runs on a worker thread.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress

_MAX_BOXES = 2**15  # This many are read in one container, as a property's index has 15 bits.
_MAX_ITEMS = 2**16
_VERSION_AND_FLAGS = 4  # A full box starts with this many bytes of them.


def primary_properties(data: bytes) -> dict[bytes, memoryview]:
    """Return the body of each property by its type. A malformed file has none."""
    with suppress(KeyError, IndexError, struct.error):
        top_level = dict(_boxes(memoryview(data)))
        meta = dict(_boxes(top_level[b"meta"][_VERSION_AND_FLAGS:]))
        primary_item = int.from_bytes(meta[b"pitm"][_VERSION_AND_FLAGS:][:4])
        tables = dict(_boxes(meta[b"iprp"]))
        properties = list(_boxes(tables[b"ipco"]))
        indices = _property_indices(tables[b"ipma"], primary_item)
        return dict(properties[index - 1] for index in indices if index != 0)
    return {}


def _boxes(container: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and the body of each box that lies directly in `container`."""
    unread = container
    for _ in range(_MAX_BOXES):
        if len(unread) < 8:
            return
        size, box_type = struct.unpack_from(">I4s", unread)
        body_start = 8
        if size == 1:  # The real size follows in 64 bits.
            [size] = struct.unpack_from(">Q", unread, body_start)
            body_start = 16
        if size == 0:  # The box runs to the end.
            size = len(unread)
        yield box_type, unread[body_start:size]
        unread = unread[size:]


def _property_indices(associations: memoryview, item: int) -> list[int]:
    """Return the positions of an item's properties, which count from 1."""
    version, flags, num_items = struct.unpack_from(">B2xBI", associations)
    entry = struct.Struct(">IB" if version else ">HB")
    # An index has one or two bytes, of which the top bit is a flag.
    has_two_bytes = flags & 1
    code = "H" if has_two_bytes else "B"
    mask = 0x7FFF if has_two_bytes else 0x7F
    offset = 8
    for _ in range(min(num_items, _MAX_ITEMS)):
        item_id, num_indices = entry.unpack_from(associations, offset)
        indices = struct.Struct(f">{num_indices}{code}")
        offset += entry.size
        if item_id == item:
            return [index & mask for index in indices.unpack_from(associations, offset)]
        offset += indices.size
    return []

"""Finding which of a TIFF's directories are pages, on a worker thread.

The others are thumbnails, masks or the smaller levels of a pyramid.
"""

import struct
from collections.abc import Iterator
from typing import Literal

import msgspec
from PIL import TiffImagePlugin as tiff

from media._decoders.formats import image_format
from media._errors import MediaError
from media._policy import MAX_PAGES
from media._pool import check_cancelled

# These are tags.
_NEW_SUBFILE_TYPE = 254
_SUBFILE_TYPE = 255
_EXIF_THUMBNAIL = 513

# These are the bits of NewSubfileType.
_REDUCED_BIT = 1
_PAGE_BIT = 2
_MASK_BIT = 4

_SUBFILE_TYPE_REDUCED = 2
_BYTES_BY_TYPE = {3: 2, 4: 4}  # Type 3 is a SHORT, and type 4 is a LONG.
_MAX_ENTRIES = 40 * MAX_PAGES
_Tags = dict[int, int]


class TiffPage(msgspec.Struct, frozen=True):
    """One page of a TIFF, which `probe_image` and `decode_image` take as they take a file."""

    data: bytes
    head: bytes  # This is the file's header, changed to point at this page's directory.


def tiff_pages(data: bytes) -> list[TiffPage]:
    """Return the pages of a TIFF in order, or none if it is another kind of file."""
    if image_format(data) != "TIFF":
        return []
    order = "<" if data[:2] == b"II" else ">"
    is_bigtiff = b"+" in data[2:4]
    pointer = struct.Struct(order + ("Q" if is_bigtiff else "I"))
    page_offsets: list[int] = []
    previous_page: _Tags = {}
    try:
        for offset, tags in _directories(data, order, pointer):
            if not _is_derived(tags, previous_page):
                page_offsets.append(offset)
                previous_page = tags
    except (struct.error, OverflowError):
        raise MediaError("the TIFF image is truncated or damaged") from None
    # The header is a signature that is as long as a pointer, and a pointer to the first directory.
    if not page_offsets:
        return [TiffPage(data, head=data[: 2 * pointer.size])]
    signature = data[: pointer.size]
    return [TiffPage(data, head=signature + pointer.pack(offset)) for offset in page_offsets]


def _directories(data: bytes, order: str, pointer: struct.Struct) -> Iterator[tuple[int, _Tags]]:
    """Yield each directory's offset and tags. Only a tag of one integer has its true value.

    Pillow's reader would load every tag's data, and takes a broken chain for the last page.
    """
    byte_order: Literal["little", "big"] = "little" if order == "<" else "big"
    counter = struct.Struct(order + ("Q" if pointer.size == 8 else "H"))
    entry = struct.Struct(f"{order}HH{pointer.size}x{pointer.size}s")
    seen_offsets: set[int] = set()
    total_entries = 0
    [offset] = pointer.unpack_from(data, pointer.size)
    while offset:
        check_cancelled()
        [num_entries] = counter.unpack_from(data, offset)
        total_entries += num_entries
        start = offset + counter.size
        end = start + num_entries * entry.size
        if end > len(data) or num_entries == 0:
            raise struct.error
        if offset in seen_offsets:
            raise MediaError("the TIFF image is damaged: its pages form a loop")
        if len(seen_offsets) == MAX_PAGES or total_entries > _MAX_ENTRIES:
            raise MediaError(f"the TIFF is over the limit of {MAX_PAGES:,} pages")
        seen_offsets.add(offset)
        tags = {
            tag: int.from_bytes(value[: _BYTES_BY_TYPE.get(value_type)], byte_order)
            for tag, value_type, value in entry.iter_unpack(data[start:end])
        }
        yield offset, tags
        if end == len(data):  # The file ends without a pointer to a next directory.
            return
        [offset] = pointer.unpack_from(data, end)


def _is_derived(tags: _Tags, previous_page: _Tags) -> bool:
    """Say whether a directory only shows the previous page again. In doubt, it is a page."""
    flags = tags.get(_NEW_SUBFILE_TYPE, 0)
    if flags & (_REDUCED_BIT | _MASK_BIT) or tags.get(_SUBFILE_TYPE) == _SUBFILE_TYPE_REDUCED:
        return True
    if _EXIF_THUMBNAIL in tags and tiff.IMAGEWIDTH not in tags:
        return True
    # Slide scanners do not mark their levels, but unlike document scanners, they write tiles.
    if flags & _PAGE_BIT or tiff.TILEWIDTH not in previous_page:
        return False
    width, height = _size(tags)
    full_width, full_height = _size(previous_page)
    has_same_shape = abs(width * full_height - height * full_width) <= full_width + full_height
    is_at_most_half = 2 * width <= full_width + 1
    return has_same_shape and is_at_most_half


def _size(tags: _Tags) -> tuple[int, int]:
    return tags.get(tiff.IMAGEWIDTH, 0), tags.get(tiff.IMAGELENGTH, 0)

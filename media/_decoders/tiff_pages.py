"""Which of a TIFF's directories are pages, and not thumbnails, masks or a pyramid's levels."""

import struct
from collections.abc import Iterator

import msgspec
from PIL import TiffImagePlugin as tiff

from media._decoders.formats import image_format
from media._errors import MediaError
from media._policy import MAX_PAGES
from media._pool import check_cancelled

_NEW_SUBFILE_TYPE, _SUBFILE_TYPE, _EXIF_THUMBNAIL = 254, 255, 513
_REDUCED, _PAGE, _MASK = 1, 2, 4  # Bits of the first.
_OLD_REDUCED = 2
_Tags = dict[int, int]


class TiffPage(msgspec.Struct, frozen=True):
    """One page of a TIFF, which `probe_image` and `decode_image` take as they take a file."""

    data: bytes
    head: bytes  # The file's header, changed to point at this page's directory.


def tiff_pages(data: bytes) -> list[TiffPage]:
    """Return the pages of a TIFF in order, or none if it is another kind of file."""
    if image_format(data) != "TIFF":
        return []
    order, big = "<" if data[:2] == b"II" else ">", b"+" in data[2:4]
    pointer = struct.Struct(order + ("Q" if big else "I"))
    offsets: list[int] = []
    page: _Tags = {}
    try:
        for offset, tags in _directories(data, order, pointer):
            if not _is_derived(tags, page):
                offsets.append(offset)
                page = tags
    except (struct.error, OverflowError):
        raise MediaError("the TIFF image is truncated or damaged") from None
    heads = [data[: pointer.size] + pointer.pack(offset) for offset in offsets]
    return [TiffPage(data, head) for head in heads or [data[: 2 * pointer.size]]]


def _directories(data: bytes, order: str, pointer: struct.Struct) -> Iterator[tuple[int, _Tags]]:
    """Each one's offset and tags. Only a tag that is one whole number has its true value.

    Pillow's reader would load every tag's data, and takes a broken chain for the last page.
    """
    counter = struct.Struct(order + ("Q" if pointer.size == 8 else "H"))
    entry = struct.Struct(f"{order}HH{pointer.size}x{pointer.size}s")
    widths = {3: 2, 4: 4}  # Of a SHORT and a LONG.
    seen, entries = set[int](), 0
    [offset] = pointer.unpack_from(data, pointer.size)
    while offset:
        check_cancelled()
        [count] = counter.unpack_from(data, offset)
        start, entries = offset + counter.size, entries + count
        end = start + count * entry.size
        if end > len(data) or not count:
            raise struct.error
        if offset in seen:
            raise MediaError("the TIFF image is damaged: its pages form a loop")
        if len(seen) == MAX_PAGES or entries > 40 * MAX_PAGES:
            raise MediaError(f"the TIFF is over the limit of {MAX_PAGES:,} pages")
        seen.add(offset)
        yield (
            offset,
            {
                tag: int.from_bytes(value[: widths.get(kind)], "little" if order == "<" else "big")
                for tag, kind, value in entry.iter_unpack(data[start:end])
            },
        )
        [offset] = pointer.unpack_from(data, end) if end < len(data) else [0]


def _is_derived(tags: _Tags, page: _Tags) -> bool:
    """Whether it only shows the `page` before it again. In doubt, it is a page."""
    kind = tags.get(_NEW_SUBFILE_TYPE, 0)
    if kind & (_REDUCED | _MASK) or tags.get(_SUBFILE_TYPE) == _OLD_REDUCED:
        return True
    if _EXIF_THUMBNAIL in tags and tiff.IMAGEWIDTH not in tags:
        return True
    # Slide scanners do not mark their levels, but unlike document scanners, they write tiles.
    if kind & _PAGE or tiff.TILEWIDTH not in page:
        return False
    (width, height), (full_width, full_height) = (
        (each.get(tiff.IMAGEWIDTH, 0), each.get(tiff.IMAGELENGTH, 0)) for each in (tags, page)
    )
    same_shape = abs(width * full_height - height * full_width) <= full_width + full_height
    return same_shape and 2 * width <= full_width + 1

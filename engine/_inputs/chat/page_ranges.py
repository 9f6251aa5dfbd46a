"""Reads a part's `pages`, which selects among a document's pages. Any thread may use it."""

import re
import sys

import media
from engine._api.errors import InvalidRequestError, checked

PageRanges = tuple[tuple[int, int], ...]  # Each is a first and a last page, counted from 1.

_OPEN_END = sys.maxsize  # This is the last page of a range such as "5-".
_RANGE = re.compile(r"\s*(?P<first>\d{1,9})\s*(?:(?P<dash>-)\s*(?P<last>\d{1,9})?\s*)?", re.A)
_MAX_LENGTH = 2048


def read_ranges(value: object, where: str) -> PageRanges:
    """Return the sorted ranges of `"2"`, `"1-3,7"` or `"5-"`. No ranges stand for every page."""
    if value is None:
        return ()
    text = str(checked(value, str | int, where))
    if len(text) > _MAX_LENGTH:
        raise _malformed(where)
    return tuple(sorted(_read_range(piece, where) for piece in text.split(",")))


def _read_range(text: str, where: str) -> tuple[int, int]:
    match = _RANGE.fullmatch(text)
    if not match:
        raise _malformed(where)
    first = int(match["first"])
    if match["last"]:
        last = int(match["last"])
    elif match["dash"]:
        last = _OPEN_END
    else:
        last = first
    if not 1 <= first <= last:
        raise _malformed(where)
    return first, last


def _malformed(where: str) -> InvalidRequestError:
    return InvalidRequestError('must be like "2" or "1-3,7", counting from 1', where)


def page_numbers(pages: str | None, num_pages: int) -> list[int]:
    """Return the pages that a text such as `"1-3,7"` chooses, in a document of `num_pages`."""
    return chosen(read_ranges(pages, "pages"), num_pages)


def chosen(ranges: PageRanges, num_pages: int) -> list[int]:
    """Return the numbers of the pages in sorted ranges, each once, in the document's order."""
    if not ranges:
        ranges = ((1, num_pages),)
    numbers: list[int] = []
    for first, last in ranges:
        highest_named = first if last == _OPEN_END else last
        if highest_named > num_pages:
            message = f"pages asks for page {highest_named}, but the file has {num_pages}"
            raise media.MediaError(message)
        if numbers:  # Ranges may overlap.
            first = max(first, numbers[-1] + 1)
        numbers += range(first, min(last, num_pages) + 1)
    return numbers

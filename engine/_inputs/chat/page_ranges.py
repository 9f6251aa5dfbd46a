"""A part's `pages`, which chooses among those of a document."""

import re
import sys

import media
from engine._api.errors import InvalidRequestError, checked

Ranges = tuple[tuple[int, int], ...]  # first and last pages, counted from 1

_LAST = sys.maxsize
_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:(-)\s*(\d{1,9})?\s*)?", re.A)
_MAX_TEXT = 2048


def read_ranges(given: object, where: str) -> Ranges:
    """`"2"`, `"1-3,7"` or `"5-"`. Nothing stands for every page."""
    if given is None:
        return ()
    text, ranges = str(checked(given, str | int, where)), []
    for piece in text[:_MAX_TEXT].split(","):
        first, dash, last = found.groups() if (found := _RANGE.fullmatch(piece)) else ("0", "", "")
        ranges.append((int(first), int(last or (_LAST if dash else first))))
    if len(text) > _MAX_TEXT or not all(1 <= first <= last for first, last in ranges):
        raise InvalidRequestError('must be like "2" or "1-3,7", counting from 1', where)
    return tuple(sorted(ranges))


def chosen(ranges: Ranges, count: int) -> list[int]:
    """The numbers of those pages, each once, in the document's order."""
    numbers: list[int] = []
    for first, last in ranges or [(1, count)]:
        if (furthest := first if last == _LAST else last) > count:
            raise media.MediaError(f"pages asks for page {furthest}, but the file has {count}")
        numbers += range(max(first, numbers[-1] + 1 if numbers else 1), min(last, count) + 1)
    return numbers

"""Reading a PDF's objects with pikepdf, whatever is wrong with them, in the PDF worker process."""

from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, BinaryIO

import pikepdf
from pikepdf import Array, Dictionary, String

_MAX_ANCESTORS = 32  # The parents may form a loop.


@contextmanager
def open_objects(file: BinaryIO) -> Iterator[pikepdf.Pdf | None]:
    """Yield the file's objects, or None if pikepdf cannot read a file that PDFium can."""
    file.seek(0)
    try:
        pdf = pikepdf.open(file, inherit_page_attributes=False)
        pdf.Root.get("/Pages")  # This fails if there is no catalog.
    except (pikepdf.PdfError, pikepdf.PasswordError, RuntimeError, ValueError):
        yield None
        return
    with pdf:
        yield pdf


def ancestry(node: Any) -> Iterator[Dictionary]:
    """Yield a page or a form field, and then each of its parents."""
    for _ in range(_MAX_ANCESTORS):
        if not isinstance(node, Dictionary):
            return
        yield node
        node = node.get("/Parent")


def inherited(node: Dictionary, key: str) -> Any:
    """Return the value that a page or a form field has or inherits, or None."""
    for ancestor in ancestry(node):
        if key in ancestor:
            return ancestor[key]
    return None


def numbers(value: Any) -> list[float]:
    """Return an array of numbers as a list, which is empty if `value` is anything else."""
    if not isinstance(value, Array):
        return []
    items: list[Any] = list(value.as_list())
    if not all(isinstance(item, int | Decimal) for item in items):
        return []
    return [float(item) for item in items]


def rectangle(value: Any) -> tuple[float, float, float, float] | None:
    """Return the left, bottom, right and top of a rectangle, or None if it is malformed."""
    coordinates = numbers(value)
    if len(coordinates) < 4:
        return None
    x1, y1, x2, y2 = coordinates[:4]
    left, right = sorted((x1, x2))
    bottom, top = sorted((y1, y2))
    return left, bottom, right, top


def string_bytes(value: Any) -> bytes:
    """Return the bytes of a string, which are empty if `value` is anything else."""
    return bytes(value) if isinstance(value, String) else b""


def has_flag(annotation: Dictionary, key: str, bits: int) -> bool:
    """Say whether any of `bits` is set in one of an annotation's integers."""
    flags: Any = annotation.get(key)
    return isinstance(flags, int) and bool(flags & bits)

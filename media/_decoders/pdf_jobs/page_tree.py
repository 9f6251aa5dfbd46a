"""Finding a PDF's pages from its page tree, and writing small PDFs of chosen pages.

PDFium believes the tree's /Count, which editors often leave wrong. The pages are numbered here as
PDFium numbers them, so both libraries mean the same page by an index.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice
from typing import Any, BinaryIO

import pikepdf
from pikepdf import Array, Dictionary, Name

_GEOMETRY = ("/MediaBox", "/CropBox", "/Rotate")
_DRAWN = ("/Contents", "/Resources", "/Group", "/Annots")
_MAX_DEPTH = 1024  # PDFium goes no deeper.


@contextmanager
def open_objects(file: BinaryIO) -> Iterator[pikepdf.Pdf | None]:
    """Give the file's objects, or None if pikepdf cannot read a file that PDFium can."""
    file.seek(0)
    try:
        pdf = pikepdf.open(file, inherit_page_attributes=False)
        pdf.Root.get("/Pages")  # This fails if there is no catalog.
    except (pikepdf.PdfError, pikepdf.PasswordError, RuntimeError, ValueError):
        yield None
        return
    with pdf:
        yield pdf


def find_pages(pdf: pikepdf.Pdf, stated: int, limit: int) -> list[Dictionary | None] | None:
    """Return up to `limit` pages in order, with None for each that is damaged.

    `stated` is PDFium's count. The result is None if pages may be lost from the tree.
    """
    pages = list(islice(_leaves(pdf.Root.get("/Pages")), limit))
    while len(pages) > stated and pages[-1] is None:  # An editor deleted it, and counted that.
        pages.pop()
    # pikepdf drops the damaged pages of a file that it has to recover, which renumbers the rest.
    if len(pages) < min(stated, limit) and pdf.get_warnings():
        return None
    return pages or None


def _leaves(root: Any) -> Iterator[Dictionary | None]:
    path = [(root, iter([root]))]  # Each node on the way down, and its children yet to visit.
    while path:
        for node in path[-1][1]:
            if not isinstance(node, Dictionary):
                yield None
            elif not isinstance(node.get("/Kids"), Array):
                yield node if node.get("/Type", Name.Page) == Name.Page else None
            elif len(path) > _MAX_DEPTH or _is_among(node, [above for above, _ in path[1:]]):
                yield None
            else:
                path.append((node, iter(node.Kids.as_list())))
                break
        else:
            path.pop()


def _is_among(node: Dictionary, others: Sequence[Dictionary]) -> bool:
    return node.is_indirect and any(node.objgen == other.objgen for other in others)


def ancestry(node: Any) -> Iterator[Dictionary]:
    """Yield a page or a form field, and then each of its parents."""
    for _ in range(32):  # The parents may form a loop.
        if not isinstance(node, Dictionary):
            return
        yield node
        node = node.get("/Parent")


def inherited(node: Dictionary, key: str) -> Any:
    """Return the value that a page or a form field has or inherits, or None."""
    return next((each[key] for each in ancestry(node) if key in each), None)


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
    corners = numbers(value)
    if len(corners) < 4:
        return None
    left, right = sorted(corners[0:4:2])
    bottom, top = sorted(corners[1:4:2])
    return left, bottom, right, top


def user_unit(page: Dictionary | None) -> float:
    """Return the number of points in one unit of the page, which PDFium takes to be 1."""
    unit: Any = None if page is None else page.get("/UserUnit")
    return float(unit) if isinstance(unit, int | Decimal) and 0 < unit <= 75_000 else 1.0


def empty_page(page: Dictionary) -> Dictionary:
    """Return a page of the same size and rotation, which has no contents and no parent."""
    empty = Dictionary(Type=Name.Page)
    for key in _GEOMETRY:
        value = inherited(page, key)
        if value is not None:
            empty[key] = value
    media = rectangle(empty.get("/MediaBox"))
    crop = rectangle(empty.get("/CropBox"))
    if media:
        empty.MediaBox = Array(media)
    if media and crop:
        width = min(media[2], crop[2]) - max(media[0], crop[0])
        height = min(media[3], crop[3]) - max(media[1], crop[1])
        if min(width, height) <= 0:  # It would leave nothing to show.
            del empty["/CropBox"]
    return empty


def detached_page(page: Dictionary) -> Dictionary:
    """Return a copy of the page with only what is drawn, and with no parent."""
    copy = empty_page(page)
    for key in _DRAWN:
        value = inherited(page, key) if key == "/Resources" else page.get(key)
        if value is not None:
            copy[key] = value
    return copy


def write_pages(
    pdf: pikepdf.Pdf, pages: Sequence[Dictionary], form: Dictionary | None = None
) -> io.BytesIO:
    """Make `pages` the only pages of `pdf`, and return a file of just the objects they use."""
    tree = pdf.make_indirect(Dictionary(Type=Name.Pages, Count=len(pages)))
    kids = [pdf.make_indirect(page) for page in pages]
    for kid in kids:
        kid.Parent = tree
    tree.Kids = Array(kids)
    for key in set(pdf.Root.keys()) - {"/Type", "/OCProperties"}:
        del pdf.Root[key]
    pdf.Root.Pages = tree
    if form is not None:
        pdf.Root.AcroForm = form
    file = io.BytesIO()
    pdf.save(
        file,
        compress_streams=False,
        stream_decode_level=pikepdf.StreamDecodeLevel.none,
        object_stream_mode=pikepdf.ObjectStreamMode.disable,
        fix_metadata_version=False,
    )
    return file

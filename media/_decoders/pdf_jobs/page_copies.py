"""Writing small PDFs of chosen pages, with their faults repaired, in the PDF worker process."""

import io
from collections.abc import Sequence
from contextlib import suppress
from typing import BinaryIO

import pikepdf
from pikepdf import Array, Dictionary, Name

from media._decoders.pdf_jobs import annotations
from media._decoders.pdf_jobs.objects import inherited, rectangle
from media._decoders.pdf_jobs.page_tree import open_page

_GEOMETRY_KEYS = ("/MediaBox", "/CropBox", "/Rotate")
_DRAWN_KEYS = ("/Contents", "/Resources", "/Group", "/Annots")


def single_page_pdf(file: BinaryIO, index: int, stated_count: int) -> io.BytesIO | None:
    """Return a PDF of one repaired page, or None if pikepdf cannot make it."""
    with suppress(pikepdf.PdfError), open_page(file, index, stated_count) as (pdf, original):
        if original is not None:
            page = _detached_page(original)
            acro_form = annotations.rewrite(pdf, page)
            return write_pages(pdf, [page], acro_form)
    return None


def empty_page(page: Dictionary) -> Dictionary:
    """Return a page of the same size and rotation, which has no contents and no parent."""
    empty = Dictionary(Type=Name.Page)
    for key in _GEOMETRY_KEYS:
        value = inherited(page, key)
        if value is not None:
            empty[key] = value
    media_box = rectangle(empty.get("/MediaBox"))
    crop_box = rectangle(empty.get("/CropBox"))
    if media_box:
        empty.MediaBox = Array(media_box)
    if media_box and crop_box and not _overlap(media_box, crop_box):
        del empty["/CropBox"]  # It would leave nothing to show.
    return empty


def _overlap(box: Sequence[float], other: Sequence[float]) -> bool:
    """Say whether two rectangles share some area."""
    left, bottom, right, top = box
    other_left, other_bottom, other_right, other_top = other
    width = min(right, other_right) - max(left, other_left)
    height = min(top, other_top) - max(bottom, other_bottom)
    return width > 0 and height > 0


def _detached_page(page: Dictionary) -> Dictionary:
    """Return a copy of the page with only what is drawn, and with no parent."""
    copy = empty_page(page)
    for key in _DRAWN_KEYS:
        value = inherited(page, key) if key == "/Resources" else page.get(key)
        if value is not None:
            copy[key] = value
    return copy


def write_pages(
    pdf: pikepdf.Pdf, pages: Sequence[Dictionary], acro_form: Dictionary | None = None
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
    if acro_form is not None:
        pdf.Root.AcroForm = acro_form
    file = io.BytesIO()
    pdf.save(
        file,
        compress_streams=False,
        stream_decode_level=pikepdf.StreamDecodeLevel.none,
        object_stream_mode=pikepdf.ObjectStreamMode.disable,
        fix_metadata_version=False,
    )
    return file

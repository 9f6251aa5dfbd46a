"""The jobs of the PDF worker process: `sizes`, `render`, `text` and `layout`.

An ordinary page is drawn from the file as it is. Any other is first written to a PDF of its own,
with its faults repaired.
"""

import io
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import msgspec
import pikepdf
import pypdfium2 as pdfium
from pypdfium2 import raw

from media._decoders.pdf_jobs import annotations
from media._decoders.pdf_jobs.drawing import draw, is_white, load_page, open_document
from media._decoders.pdf_jobs.fallback_font import FALLBACK_FONT
from media._decoders.pdf_jobs.objects import open_objects
from media._decoders.pdf_jobs.page_checks import NeedsFallbackFont, check_drawn_page
from media._decoders.pdf_jobs.page_copies import empty_page, single_page_pdf, write_pages
from media._decoders.pdf_jobs.page_tree import find_pages, open_page, user_unit
from media._decoders.pdf_jobs.placement import Placement
from media._decoders.pdf_jobs.stored_values import page_fields, page_links
from media._decoders.pdf_jobs.words import page_words
from media._decoders.pdf_layout import PdfLayout
from media._errors import MediaError

_DAMAGED = "the page is missing or damaged"


def sizes(file: BinaryIO, max_pages: int) -> bytes:
    """Return each page's width and height as floats, which are 0 if the page is damaged."""
    with open_document(file) as document, open_objects(file) as pdf:
        stated_count = len(document)
        pages = None if pdf is None else find_pages(pdf, stated_count, limit=max_pages + 1)
        num_pages = stated_count if pages is None else len(pages)
        if num_pages > max_pages:
            # The walk stops just past the limit, so only a stated count can be exact.
            number = f"{stated_count:,}" if stated_count > max_pages else f"at least {num_pages:,}"
            raise MediaError(f"the PDF has {number} pages, over the limit of {max_pages:,}")
        page_sizes = [_page_size(document, index) for index in range(num_pages)]
        if pdf is not None and pages is not None:
            _fill_missing_sizes(pdf, pages, page_sizes)
            _convert_to_points(pages, page_sizes)
    return array("f", [side for size in page_sizes for side in size]).tobytes()


def _page_size(document: Any, index: int) -> tuple[float, float]:
    """Return the page's width and height in its own units, or zeros if PDFium cannot tell."""
    with suppress(pdfium.PdfiumError):
        width, height = document.get_page_size(index)
        return width, height
    return 0, 0


def _fill_missing_sizes(
    pdf: pikepdf.Pdf, pages: list[pikepdf.Dictionary | None], page_sizes: list[tuple[float, float]]
) -> None:
    """Measure empty copies of the pages that PDFium could not measure in the file itself."""
    copies = {
        index: empty_page(page)
        for index, page in enumerate(pages)
        if page is not None and 0 in page_sizes[index]
    }
    if not copies:
        return
    with open_document(write_pages(pdf, list(copies.values()))) as document:
        for copy_index, index in enumerate(copies):
            page_sizes[index] = _page_size(document, copy_index)


def _convert_to_points(
    pages: list[pikepdf.Dictionary | None], page_sizes: list[tuple[float, float]]
) -> None:
    for index, page in enumerate(pages):
        unit = user_unit(page)
        width, height = page_sizes[index]
        page_sizes[index] = (unit * width, unit * height)


def render(file: BinaryIO, index: int, width: int, height: int) -> bytearray:
    """Return the page's BGRX pixels, unless they would lack its text or all of its contents."""
    with suppress(NeedsFallbackFont):
        return _render(file, index, width, height)
    with FALLBACK_FONT.enabled():
        return _render(file, index, width, height)


def _render(file: BinaryIO, index: int, width: int, height: int) -> bytearray:
    """Draw and check a page, from a repaired copy if it needs one."""
    with open_document(file) as document:
        page = load_page(document, index)
        if page is not None and not annotations.needs_rewriting(page):
            pixels = draw(page, width, height)
            check_drawn_page(file, index, page, is_blank=is_white(pixels))
            return pixels
        repaired = single_page_pdf(file, index, stated_count=len(document))
    if repaired is None:
        return _render_annotated(file, index, width, height)
    return _render_annotated(repaired, 0, width, height)


def _render_annotated(file: BinaryIO, index: int, width: int, height: int) -> bytearray:
    """Draw a page with its form fields, and check the text of its annotations too."""
    with open_document(file) as document:
        document.init_forms()  # This must come before the page is loaded.
        page = load_page(document, index)
        if page is None:
            raise MediaError(_DAMAGED)
        pixels = draw(page, width, height)
        is_blank = is_white(pixels)
        if len(document) > 1:  # It could not be repaired, and a copy of the file may be large.
            check_drawn_page(file, index, page, is_blank=is_blank)
            return pixels
        # Only a page's own text is examined, so the annotations are made part of the page.
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
        page.close()
        flattened = io.BytesIO()
        document.save(flattened)
        check_drawn_page(flattened, index, document[index], is_blank=is_blank)
    return pixels


def text(file: BinaryIO, index: int, max_characters: int) -> bytes:
    """Return the start of the page's text layer in UTF-8."""
    with _loaded_page(file, index) as (page, _):
        text_page = page.get_textpage()
        num_characters = min(max_characters, text_page.count_chars())
        if num_characters <= 0:
            return b""
        return str(text_page.get_text_range(0, num_characters)).encode(errors="replace")


def layout(file: BinaryIO, index: int) -> bytes:
    """Return the page's `PdfLayout` in MessagePack."""
    with _loaded_page(file, index) as (page, stated_count):
        found = PdfLayout(page_words(page))
        placement = Placement(page)
        has_annotations = raw.FPDFPage_GetAnnotCount(page) > 0
    if has_annotations:
        with open_page(file, index, stated_count) as (_, original):
            if original is not None:
                found.fields.extend(page_fields(original, placement))
                found.links.extend(page_links(original, placement))
    return msgspec.msgpack.encode(found)


@contextmanager
def _loaded_page(file: BinaryIO, index: int) -> Iterator[tuple[Any, int]]:
    """Yield PDFium's page, from a repaired copy if need be, and the file's stated page count."""
    with open_document(file) as document:
        stated_count = len(document)
        page = load_page(document, index)
        if page is not None:
            yield page, stated_count
            return
        repaired = single_page_pdf(file, index, stated_count)
    if repaired is None:
        raise MediaError(_DAMAGED)
    with open_document(repaired) as document:
        yield document[0], stated_count

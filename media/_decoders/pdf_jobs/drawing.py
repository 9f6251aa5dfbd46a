"""Opening a PDF and drawing a page with PDFium, in the PDF worker process."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pypdfium2 as pdfium
from pypdfium2 import raw

from media._errors import MediaError


@contextmanager
def open_document(file: BinaryIO) -> Iterator[Any]:
    """Yield PDFium's document, or raise the reason why the file has no pages to draw."""
    try:
        document = pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        causes = {
            raw.FPDF_ERR_PASSWORD: "the PDF is encrypted, and needs a password",
            raw.FPDF_ERR_SECURITY: "the PDF is encrypted in a way that is not supported",
        }
        cause = causes.get(error.err_code, "the PDF is truncated or damaged, or has no pages")
        raise MediaError(cause) from None
    with document:
        # The one page of such a form only tells the reader to get another viewer.
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise MediaError(
                "the PDF is a dynamic XFA form, which has no pages; print it to a PDF first"
            )
        yield document


def load_page(document: Any, index: int) -> Any:
    """Return the page, or None if PDFium cannot find it or it has no area."""
    try:
        page = document[index]
    except pdfium.PdfiumError:
        return None
    return page if min(page.get_size()) > 0 else None


def draw(page: Any, width: int, height: int) -> bytearray:
    """Return the page's BGRX pixels. `page.render` would use one scale for both sides."""
    pixels = bytearray(b"\xff") * (4 * width * height)
    buffer = (ctypes.c_ubyte * len(pixels)).from_buffer(pixels)
    bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx, buffer=buffer)
    # The page is placed at (0, 0) with this size, and with a rotation of 0.
    raw.FPDF_RenderPageBitmap(bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT)
    if page.formenv:  # Form fields are drawn in a pass of their own.
        raw.FPDF_FFLDraw(page.formenv, bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT)
    bitmap.close()
    return pixels


def is_white(pixels: bytearray) -> bool:
    """Say whether nothing was drawn."""
    white = b"\xff" * 2**16
    starts = range(0, len(pixels), len(white))
    return all(white.startswith(pixels[start : start + len(white)]) for start in starts)

"""The worker's three jobs: `sizes`, `render` and `text`.

An ordinary page is drawn from the file as it is. Any other is first written to a PDF of its own,
with its faults repaired.
"""

import io
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import pikepdf
import pypdfium2 as pdfium
from pypdfium2 import raw

from media._decoders.pdf_jobs import annotations, contents, glyphs, page_tree
from media._decoders.pdf_jobs.drawing import draw, is_white, load_page, open_document
from media._decoders.pdf_jobs.fallback_font import FallbackFont
from media._decoders.pdf_jobs.visibility import visible_characters
from media._errors import MediaError

_DAMAGED = "the page is missing or damaged"
_FALLBACK_FONT = FallbackFont()


class _NeedsFallbackFont(Exception):
    pass


def sizes(file: BinaryIO, max_pages: int) -> bytes:
    """Return each page's width and height as floats, which are 0 if the page is damaged."""
    with open_document(file) as document, page_tree.open_objects(file) as pdf:
        stated = len(document)
        pages = None if pdf is None else page_tree.find_pages(pdf, stated, max_pages + 1)
        count = stated if pages is None else len(pages)
        if count > max_pages:
            number = f"{stated:,}" if stated > max_pages else f"at least {count:,}"
            raise MediaError(f"the PDF has {number} pages, over the limit of {max_pages:,}")
        found = [_size(document, index) for index in range(count)]
        if pdf is not None and pages is not None:
            _complete_sizes(pdf, pages, found)
    return array("f", [side for size in found for side in size]).tobytes()


def _size(document: Any, index: int) -> tuple[float, float]:
    with suppress(pdfium.PdfiumError):
        width, height = document.get_page_size(index)
        return width, height
    return 0, 0


def _complete_sizes(
    pdf: pikepdf.Pdf, pages: list[pikepdf.Dictionary | None], found: list[tuple[float, float]]
) -> None:
    """Add the sizes of the pages that PDFium could not measure, and convert all to points."""
    unmeasured = {
        index: page_tree.empty_page(page)
        for index, page in enumerate(pages)
        if page is not None and 0 in found[index]
    }
    if unmeasured:
        with open_document(page_tree.write_pages(pdf, list(unmeasured.values()))) as document:
            for position, index in enumerate(unmeasured):
                found[index] = _size(document, position)
    for index, unit in enumerate(map(page_tree.user_unit, pages)):
        width, height = found[index]
        found[index] = unit * width, unit * height


def render(file: BinaryIO, index: int, width: int, height: int) -> bytearray:
    """Return the page's BGRX pixels, unless they would lack its text or all of its contents."""
    with suppress(_NeedsFallbackFont):
        return _render(file, index, (width, height))
    with _FALLBACK_FONT.enabled():
        return _render(file, index, (width, height))


def _render(file: BinaryIO, index: int, size: tuple[int, int]) -> bytearray:
    with open_document(file) as document:
        page = load_page(document, index)
        if page is not None and not annotations.needs_rewriting(page):
            pixels = draw(page, *size)
            _check(file, index, page, is_white(pixels))
            return pixels
        repaired = _single_page(file, index, len(document))
    if repaired is None:
        return _render_annotated(file, index, size)
    return _render_annotated(repaired, 0, size)


def _render_annotated(file: BinaryIO, index: int, size: tuple[int, int]) -> bytearray:
    """Draw a page with its form fields, and check the text of its annotations too."""
    with open_document(file) as document:
        document.init_forms()  # This must come before the page is loaded.
        page = load_page(document, index)
        if page is None:
            raise MediaError(_DAMAGED)
        pixels = draw(page, *size)
        if len(document) > 1:  # It could not be repaired, and a copy of the file may be large.
            _check(file, index, page, is_white(pixels))
            return pixels
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)  # Only a page's own text is examined.
        page.close()
        flattened = io.BytesIO()
        document.save(flattened)
        _check(flattened, index, document[index], is_white(pixels))
    return pixels


def text(file: BinaryIO, index: int, max_characters: int) -> bytes:
    """Return the start of the page's text layer in UTF-8."""
    with open_document(file) as document:
        page = load_page(document, index)
        if page is not None:
            return _text(page, max_characters)
        repaired = _single_page(file, index, len(document))
    if repaired is None:
        raise MediaError(_DAMAGED)
    with open_document(repaired) as document:
        return _text(document[0], max_characters)


def _text(page: Any, max_characters: int) -> bytes:
    layer = page.get_textpage()
    count = min(max_characters, layer.count_chars())
    return str(layer.get_text_range(0, count)).encode(errors="replace") if count > 0 else b""


@contextmanager
def _page_objects(file: BinaryIO, index: int, stated: int) -> Iterator[tuple[Any, Any]]:
    """Give pikepdf's document and page. The page is None if pikepdf cannot be sure of it."""
    with page_tree.open_objects(file) as pdf:
        pages = None if pdf is None else page_tree.find_pages(pdf, stated, max(stated, index + 1))
        is_found = pages is not None and 0 <= index < len(pages)
        yield pdf, pages[index] if pages and is_found else None


def _single_page(file: BinaryIO, index: int, stated: int) -> io.BytesIO | None:
    """Return a PDF of one repaired page, or None if pikepdf cannot make it."""
    with suppress(pikepdf.PdfError), _page_objects(file, index, stated) as (pdf, original):
        if original is not None:
            page = page_tree.detached_page(original)
            form = annotations.rewrite(pdf, page)
            return page_tree.write_pages(pdf, [page], form)
    return None


def _check(file: BinaryIO, index: int, page: Any, is_blank: bool) -> None:
    """Refuse a page that was drawn without its contents, or without text that would be seen."""
    stated = len(page.pdf)
    if is_blank:
        _check_contents(file, index, stated, page)
    missing, count = glyphs.missing_characters(page)
    if not glyphs.beyond_strays(missing, count, is_blank) and not _FALLBACK_FONT.would_help(
        missing
    ):
        return
    single_page = _single_page(file, index, stated)
    if single_page is not None:
        missing = visible_characters(single_page, missing)
    if _FALLBACK_FONT.would_help(missing):
        raise _NeedsFallbackFont
    missing = glyphs.beyond_strays(missing, count, is_blank)
    if missing:
        raise MediaError(f"the page's text cannot be drawn: {_cause_and_cure(missing[0])}")


def _cause_and_cure(character: glyphs.Character) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "-", character.font)[:64].strip("-") or "(unnamed)"
    if character.embedded:
        return f"its embedded font {name} is damaged or lacks glyphs; export the PDF again"
    return (
        f"the font {name} is not embedded or is damaged, and no installed font can replace it; "
        "embed the fonts in the PDF, or install that font where Foveal runs (Noto CJK serves for "
        "Chinese, Japanese and Korean, and Liberation Sans for Greek and Cyrillic)"
    )


def _check_contents(file: BinaryIO, index: int, stated: int, page: Any) -> None:
    """Refuse a page that came out blank because its contents cannot be read."""
    if contents.has_unreadable_image(page):
        raise MediaError("the page is damaged: its image cannot be decoded")
    with _page_objects(file, index, stated) as (_, original):
        if original is not None and contents.has_lost_contents(original):
            raise MediaError("the page is damaged: its contents are missing or cannot be read")

"""Reading the characters of a page's text layer with their positions, in the PDF worker process.

Points and directions are complex numbers. Dividing a point by the direction of the text gives its
distance along the line as the real part, and its height as the imaginary part.
"""

import ctypes
import math
import sys
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from pypdfium2 import raw

from media._decoders.pdf_jobs.glyphs import UNPAINTED_MODES, read_name
from media._errors import MediaError

_MAX_CHARACTERS = 200_000
_LINE_END_HYPHENS = (0x2, 0xAD, 0xFFFE)
_COMBINING_ACCENTS = dict(
    zip(
        "`\xb4\u02c6\u02dc\xaf\u02d8\u02d9\xa8\u02da\u02dd\u02c7\xb8",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        strict=True,
    )
)
_MAX_KERNING = 0.12  # This is in ems.
_ACCENT_REACH = 150  # PDFium keeps an accent within so many characters of its letter.


class Style(NamedTuple):
    """What the characters of one text object share."""

    address: int
    font: str
    size: float
    direction: complex
    is_hidden: bool


class Character(NamedTuple):
    """A character, with its extent along its line. `ink` has two opposite corners."""

    text: str
    style: Style
    start: float
    end: float
    baseline: float
    ink: tuple[complex, complex]
    follows_space: bool


def page_characters(page: Any) -> list[Character]:
    """Return the page's characters other than spaces, in the order in which they are stored."""
    return _with_ligatures_in_order(_with_accents_on_letters(list(_characters(page))))


def _with_accents_on_letters(characters: list[Character]) -> list[Character]:
    """Merge each accent into the letter under it. TeX sets one as a character of its own."""
    merged = set()
    for index, accent in enumerate(characters):
        if accent.text not in _COMBINING_ACCENTS:
            continue
        middle = (accent.start + accent.end) / 2
        first = max(0, index - _ACCENT_REACH)
        for other, letter in enumerate(characters[first : index + _ACCENT_REACH], first):
            is_level = abs(letter.baseline - accent.baseline) < 0.6 * letter.style.size
            is_letter = letter.text[0].isalpha() and letter.text not in _COMBINING_ACCENTS
            if is_letter and is_level and letter.start < middle < letter.end:
                text = letter.text.replace("\u0131", "i") + _COMBINING_ACCENTS[accent.text]
                characters[other] = letter._replace(text=unicodedata.normalize("NFC", text))
                merged.add(index)
                break

    kept: list[Character] = []
    for index, character in enumerate(characters):
        if index in merged:
            continue
        if index - 1 in merged and kept:  # PDFium has guessed spaces at the jumps to and fro.
            is_apart = abs(character.start - kept[-1].end) > _MAX_KERNING * character.style.size
            character = character._replace(follows_space=is_apart)
        kept.append(character)
    return kept


def _with_ligatures_in_order(characters: list[Character]) -> list[Character]:
    """Undo PDFium's reversal of the letters within one right-to-left glyph, such as lam-alef."""
    ordered = []
    for _, group in groupby(characters, lambda item: (item.start, item.end, item.baseline)):
        glyph = list(group)
        if all(unicodedata.bidirectional(item.text[0]) in ("R", "AL") for item in glyph):
            glyph = [glyph[0]._replace(text="".join(item.text for item in reversed(glyph)))]
        ordered += glyph
    return ordered


def _characters(page: Any) -> Iterator[Character]:
    text_page = page.get_textpage()
    handle = text_page.raw
    num_characters = text_page.count_chars()
    if num_characters > _MAX_CHARACTERS:
        raise MediaError(f"the page has over {_MAX_CHARACTERS:,} characters")
    covered = _covered_objects(page)
    left, right, bottom, top, x, y = (ctypes.c_double() for _ in range(6))
    cell = raw.FS_RECTF()
    style = None
    follows_space = False
    for index in range(num_characters):
        text = _text(handle, index)
        text_object = raw.FPDFText_GetTextObject(handle, index)
        if text.isspace() or not text_object:
            follows_space = True
            continue
        address = ctypes.addressof(text_object.contents)
        if style is None or style.address != address:
            style = _style(handle, index, text_object, is_covered=address in covered)
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        raw.FPDFText_GetCharBox(handle, index, left, right, bottom, top)
        raw.FPDFText_GetLooseCharBox(handle, index, cell)
        edges = [
            (complex(cell.left, cell.bottom) / style.direction).real,
            (complex(cell.right, cell.top) / style.direction).real,
        ]
        baseline = (complex(x.value, y.value) / style.direction).imag
        ink = (complex(left.value, bottom.value), complex(right.value, top.value))
        if style.size > 0 and math.isfinite(sum(edges) + baseline + abs(sum(ink)) + style.size):
            yield Character(text, style, min(edges), max(edges), baseline, ink, follows_space)
        follows_space = False


def _text(handle: Any, index: int) -> str:
    code = raw.FPDFText_GetUnicode(handle, index)
    if code in _LINE_END_HYPHENS and raw.FPDFText_IsHyphen(handle, index) == 1:
        return "-"
    is_unmapped = raw.FPDFText_HasUnicodeMapError(handle, index) == 1
    if code > sys.maxunicode or (is_unmapped and code != ord(" ")):
        return "\ufffd"
    return chr(code)


def _style(handle: Any, index: int, text_object: Any, *, is_covered: bool) -> Style:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(handle, index, matrix)
    font_size = raw.FPDFText_GetFontSize(handle, index)
    direction = complex(matrix.a, matrix.b) * font_size
    is_unpainted = raw.FPDFTextObj_GetTextRenderMode(text_object) in UNPAINTED_MODES
    return Style(
        address=ctypes.addressof(text_object.contents),
        font=read_name(raw.FPDFFont_GetBaseFontName, raw.FPDFTextObj_GetFont(text_object)),
        size=abs(font_size) * math.hypot(matrix.c, matrix.d),
        direction=direction / abs(direction) if direction else 1,
        is_hidden=is_unpainted or is_covered,
    )


def _covered_objects(page: Any) -> set[int]:
    """Return the addresses of the text objects over which an image is painted later."""
    covered = set()
    later_images: list[tuple[float, float, float, float]] = []
    kinds = [raw.FPDF_PAGEOBJ_TEXT, raw.FPDF_PAGEOBJ_IMAGE]
    for item in reversed(list(page.get_objects(kinds))):
        is_image = item.type == raw.FPDF_PAGEOBJ_IMAGE
        if not is_image and not later_images:
            continue
        bounds = item.get_bounds()
        form = item.container
        while form is not None:
            bounds = form.get_matrix().on_rect(*bounds)
            form = form.container
        left, bottom, right, top = bounds
        if is_image:
            if min(right - left, top - bottom) > 100:  # A smaller one could not hide a paragraph.
                later_images.append(bounds)
            continue
        x = (left + right) / 2
        y = (bottom + top) / 2
        if any(image[0] < x < image[2] and image[1] < y < image[3] for image in later_images):
            covered.add(ctypes.addressof(item.raw.contents))
    return covered

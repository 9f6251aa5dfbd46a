"""Grouping the characters of a page's text layer into words, in the PDF worker process.

Points and directions are complex numbers. Dividing a point by the direction of the text gives its
distance along the line as the real part, and its height as the imaginary part.
"""

import ctypes
import math
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pypdfium2 import raw

from media._decoders.pdf_jobs.glyphs import UNPAINTED_MODES, read_name
from media._decoders.pdf_jobs.placement import Placement
from media._decoders.pdf_layout import PdfWord
from media._errors import MediaError

_MAX_CHARACTERS = 200_000
_LINE_END_HYPHENS = (0x2, 0xAD, 0xFFFE)
# These distances are in ems.
_MAX_LETTER_GAP = 0.6
_MAX_JOINED_GAP = 0.14
_MAX_OVERLAP = 0.35
_MIN_SCRIPT_SHIFT = 0.08
_MAX_SCRIPT_SHIFT = 0.65
_MAX_SCRIPT_SIZE = 0.87
_DESCENT = 0.2

_Script = Literal["", "sup", "sub"]


class _Style(NamedTuple):
    """What the characters of one text object share."""

    address: int
    font: str
    size: float
    direction: complex
    is_hidden: bool


class _Character(NamedTuple):
    """A character, with its extent along its line. `ink` has two opposite corners."""

    text: str
    style: _Style
    start: float
    end: float
    baseline: float
    ink: tuple[complex, complex]
    follows_space: bool


class _Run(NamedTuple):
    """A word's characters. `base` is the character that an exponent or an index belongs to."""

    characters: list[_Character]
    base: _Character
    script: _Script
    is_joined: bool


def page_words(page: Any) -> list[PdfWord]:
    """Return the words of the page's text layer, in the order in which they are stored."""
    runs: list[_Run] = []
    for character in _characters(page):
        _extend(runs, character)
    placement = Placement(page)
    return [_word(run, placement) for run in runs]


def _extend(runs: list[_Run], character: _Character) -> None:
    """Add the character to the last run, or start another."""
    if not runs or abs(runs[-1].base.style.direction - character.style.direction) > 0.05:
        runs.append(_Run([character], character, "", is_joined=False))
        return
    run = runs[-1]
    last = run.characters[-1]
    em = run.base.style.size
    gap = max(character.start - last.end, last.start - character.end) / em  # Text may run leftward.
    shift = (character.baseline - run.base.baseline) / em
    is_near = gap < _MAX_LETTER_GAP and abs(shift) < _MAX_SCRIPT_SHIFT

    script: _Script = ""
    is_smaller = character.style.size < _MAX_SCRIPT_SIZE * em
    if is_near and is_smaller and abs(shift) > _MIN_SCRIPT_SHIFT:
        script = "sup" if shift > 0 else "sub"
    if script != run.script:
        base = run.base if script else character
        runs.append(_Run([character], base, script, is_joined=is_near and gap < _MAX_JOINED_GAP))
        return

    # A table's cell may overflow into the next one, whose text then starts on top of it.
    is_overprinted = character.style is not last.style and gap < -_MAX_OVERLAP
    is_overprinted = is_overprinted and last.text.isalnum() and character.text.isalnum()
    is_level = bool(script) or abs(shift) < 0.3
    if is_near and is_level and not character.follows_space and not is_overprinted:
        run.characters.append(character)
    else:
        runs.append(_Run([character], run.base if script else character, script, is_joined=False))


def _word(run: _Run, placement: Placement) -> PdfWord:
    style = run.base.style
    text = "".join(character.text for character in run.characters)
    # PDFium may give a character outside the basic plane as its two surrogates.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    ink = [corner for character in run.characters for corner in character.ink]
    heights = [(corner / style.direction).imag for corner in ink]
    ink_height = max(heights) - min(heights)
    bottom = run.base.baseline - _DESCENT * style.size
    top = bottom + style.size
    # A Type 3 font's stated size need have nothing to do with its glyphs.
    is_too_low = text.isalnum() and not run.script and 0 < ink_height < 0.25 * style.size
    if ink_height > 2 * style.size or is_too_low:
        bottom = min(heights)
        top = max(heights)
    start = min(character.start for character in run.characters)
    end = max(character.end for character in run.characters)
    corners = [complex(x, y) * style.direction for x in (start, end) for y in (bottom, top)]
    return PdfWord(
        text=text,
        box=placement.rectangle((corner.real, corner.imag) for corner in corners),
        ink_box=placement.rectangle((corner.real, corner.imag) for corner in ink),
        degrees=placement.degrees(style.direction),
        font=run.characters[0].style.font,
        script=run.script,
        is_joined=run.is_joined,
        is_hidden=run.characters[0].style.is_hidden,
    )


def _characters(page: Any) -> Iterator[_Character]:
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
            yield _Character(text, style, min(edges), max(edges), baseline, ink, follows_space)
        follows_space = False


def _text(handle: Any, index: int) -> str:
    code = raw.FPDFText_GetUnicode(handle, index)
    if code in _LINE_END_HYPHENS and raw.FPDFText_IsHyphen(handle, index) == 1:
        return "-"
    is_unmapped = raw.FPDFText_HasUnicodeMapError(handle, index) == 1
    if code > sys.maxunicode or (is_unmapped and code != ord(" ")):
        return "\ufffd"
    return chr(code)


def _style(handle: Any, index: int, text_object: Any, *, is_covered: bool) -> _Style:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(handle, index, matrix)
    font_size = raw.FPDFText_GetFontSize(handle, index)
    direction = complex(matrix.a, matrix.b) * font_size
    is_unpainted = raw.FPDFTextObj_GetTextRenderMode(text_object) in UNPAINTED_MODES
    return _Style(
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

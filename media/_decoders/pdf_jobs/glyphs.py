"""Finding the characters of a page for which PDFium has no glyph, in the PDF worker process.

PDFium leaves those out silently, or draws the font's box for a missing character.
"""

import ctypes
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from pypdfium2 import raw

# A font may lack this many different characters, such as a space with a wrong code.
_MAX_STRAY_CODES = 2
# A page's characters are all examined only if a sample of about this many has a suspect.
_NUM_SAMPLES = 400
_MAX_STRIDE = 8
# This is in ems. PDFium gives a character without a glyph a height of 0.001.
_MIN_GLYPH_HEIGHT = 0.005
_MAX_NOTDEF_SEGMENTS = 24  # The glyph for a missing character is a box, at most with a cross.
UNPAINTED_MODES = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_PICTOGRAM_FONT = re.compile(r"(?i)ding|symbol")


class SuspectCharacter(NamedTuple):
    """A character that may lack its glyph.

    `box` is its left, bottom, right and top in the page's units. `outline` has the coordinates of
    the glyph that was drawn, and is empty if the glyph is certainly missing.
    """

    font: str
    embedded: bool
    code: int
    text_object_address: int
    box: tuple[float, float, float, float]
    outline: tuple[float, ...]


def missing_characters(page: Any) -> tuple[list[SuspectCharacter], int]:
    """Return the characters that have no glyph, and the number of all the page's characters.

    This changes the page, so it must have been drawn already.
    """
    _widen_empty_text_objects(page.raw, raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject)
    text_page = page.get_textpage()
    num_characters = text_page.count_chars()
    examiner = _CharacterExaminer(text_page.raw)
    stride = min(1 + num_characters // _NUM_SAMPLES, _MAX_STRIDE)
    if not any(examiner.examine(index) for index in range(0, num_characters, stride)):
        return [], num_characters

    suspects = []
    codes_by_outline = defaultdict(set)
    for index in range(num_characters):
        suspect = examiner.examine(index)
        if suspect is not None:
            suspects.append(suspect)
            codes_by_outline[suspect.font, suspect.outline].add(suspect.code)
    missing = []
    for suspect in suspects:
        # Different letters have the same outline only if it is the font's box for a missing one.
        num_codes = len(codes_by_outline[suspect.font, suspect.outline])
        if not suspect.outline or num_codes > _MAX_STRAY_CODES:
            missing.append(suspect)
    return missing, num_characters


def significant_characters(
    missing: list[SuspectCharacter], num_characters: int, is_blank: bool
) -> list[SuspectCharacter]:
    """Return the missing characters that matter, on a page that has `num_characters` in all.

    A low code of unknown meaning is usually a space or a tab, unless most of the page is missing.
    A few stray characters of a font matter only if the page came out blank.
    """
    printable = [character for character in missing if character.code > ord(" ")]
    if is_blank and printable:
        return missing
    is_mostly_missing = 2 * len(missing) > num_characters
    candidates = missing if is_mostly_missing else printable
    codes_by_font = defaultdict(set)
    for character in candidates:
        codes_by_font[character.font].add(character.code)
    fonts = {font for font, codes in codes_by_font.items() if len(codes) > _MAX_STRAY_CODES}
    return [character for character in candidates if character.font in fonts]


def font_name(stored: bytes) -> str:
    """Return a font's name without the tag of a subset, which PDFium does not always keep."""
    return re.sub(r"^.{6}\+", "", stored.decode("latin-1"))


def _widen_empty_text_objects(parent: Any, count_objects: Any, get_object: Any) -> None:
    """Give a stroke to each text object of no width, which PDFium's text page would omit.

    A file that places each character by itself has only such objects if its font is missing.
    """
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    for index in range(count_objects(parent)):
        item = get_object(parent, index)
        kind = raw.FPDFPageObj_GetType(item)
        if kind == raw.FPDF_PAGEOBJ_FORM:
            _widen_empty_text_objects(item, raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject)
        if kind != raw.FPDF_PAGEOBJ_TEXT:
            continue
        raw.FPDFPageObj_GetBounds(item, left, bottom, right, top)
        if right.value - left.value > 0.01:
            continue
        if raw.FPDFTextObj_GetTextRenderMode(item) not in UNPAINTED_MODES:
            raw.FPDFTextObj_SetTextRenderMode(item, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(item, 1)
            raw.FPDFPageObj_Transform(item, 1, 0, 0, 1, 0, 0)  # This computes its bounds again.


class _CharacterExaminer:
    """An examiner of the characters of one text page, which reuses its buffers for each of them."""

    def __init__(self, text: Any) -> None:
        self._text_page = text
        self._edges = [ctypes.c_double() for _ in range(4)]
        self._matrix = raw.FS_MATRIX()

    def examine(self, index: int) -> SuspectCharacter | None:
        """Return the character at `index`, unless it was drawn or is not meant to be."""
        code = raw.FPDFText_GetUnicode(self._text_page, index)
        is_unmapped = raw.FPDFText_HasUnicodeMapError(self._text_page, index) == 1
        is_alphanumeric = code <= sys.maxunicode and chr(code).isalnum()
        if not is_unmapped and not is_alphanumeric:
            return None
        height = self._glyph_height(index)
        has_glyph = height is not None and height > _MIN_GLYPH_HEIGHT
        if has_glyph and code < 128 and not is_unmapped:
            return None
        text_object = raw.FPDFText_GetTextObject(self._text_page, index)
        if not text_object or raw.FPDFTextObj_GetTextRenderMode(text_object) in UNPAINTED_MODES:
            return None

        font = raw.FPDFTextObj_GetFont(text_object)
        embedded = raw.FPDFFont_GetIsEmbedded(font) == 1
        if height is None and (is_unmapped or not _font_family(font)):
            has_glyph = True  # There is no way to tell.
        elif not has_glyph and not is_unmapped:
            has_glyph = bool(_glyph_path(font, code))  # PDFium may take it from another font.

        # A glyph from a font that is not embedded may still be the wrong one.
        outline: tuple[float, ...] = ()
        if has_glyph and embedded:
            return None
        if has_glyph and is_unmapped:
            if not _is_substitute(font):  # A substitute has other glyphs at the same numbers.
                return None
        elif has_glyph:
            outline = tuple(_simple_outline(font, code))
            if not outline:  # It cannot be the box for a missing character.
                return None

        box = raw.FS_RECTF()
        raw.FPDFText_GetLooseCharBox(self._text_page, index, box)
        return SuspectCharacter(
            font=read_name(raw.FPDFFont_GetBaseFontName, font),
            embedded=embedded,
            code=code,
            text_object_address=ctypes.addressof(text_object.contents),
            box=(box.left, box.bottom, box.right, box.top),
            outline=outline,
        )

    def _glyph_height(self, index: int) -> float | None:
        """Return the glyph's height in ems, or None if the text is too diagonal to tell."""
        left, right, bottom, top = self._edges
        raw.FPDFText_GetCharBox(self._text_page, index, left, right, bottom, top)
        width = right.value - left.value
        height = top.value - bottom.value
        matrix = self._matrix
        raw.FPDFText_GetMatrix(self._text_page, index, matrix)
        # The box encloses the glyph's own box as the matrix has turned it. Solve for its height.
        upright = abs(matrix.a * matrix.d)
        sideways = abs(matrix.b * matrix.c)
        size = abs(raw.FPDFText_GetFontSize(self._text_page, index))
        if not size or abs(upright - sideways) <= 0.1 * (upright + sideways):
            return None
        glyph_height = (height * abs(matrix.a) - width * abs(matrix.b)) / (upright - sideways)
        return float(glyph_height / size)


def _glyph_path(font: Any, code: int) -> Any:
    return raw.FPDFFont_GetGlyphPath(font, code, 1)


def _simple_outline(font: Any, code: int) -> Iterator[float]:
    """Yield the coordinates of a glyph that is simple enough to be the box for a missing one."""
    path = _glyph_path(font, code)
    num_segments = raw.FPDFGlyphPath_CountGlyphSegments(path)
    if num_segments > _MAX_NOTDEF_SEGMENTS:
        return
    x = ctypes.c_float()
    y = ctypes.c_float()
    for index in range(num_segments):
        segment = raw.FPDFGlyphPath_GetGlyphPathSegment(path, index)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        yield x.value
        yield y.value


def _is_substitute(font: Any) -> bool:
    """Say whether another typeface stands in for a font of letters. A Type 3 font has no family."""
    family = _font_family(font).replace(" ", "").lower()
    name = read_name(raw.FPDFFont_GetBaseFontName, font).replace(" ", "").lower()
    return bool(family) and not name.startswith(family) and not _PICTOGRAM_FONT.search(name)


def _font_family(font: Any) -> str:
    return read_name(raw.FPDFFont_GetFamilyName, font)


def read_name(getter: Any, font: Any) -> str:
    """Return the name that PDFium's `getter` writes for a font, without the tag of a subset."""
    buffer = ctypes.create_string_buffer(256)
    getter(font, buffer, len(buffer))
    return font_name(buffer.value)

"""Finding the characters of a page for which PDFium has no glyph. It leaves those out silently."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from pypdfium2 import raw

_STRAY = 2  # A font may lack this many different characters, such as a space with a wrong code.
_SAMPLES = 400  # A page's characters are all examined only if one of about so many is suspect.
_MAX_STRIDE = 8
_FLAT = 0.005  # Ems. PDFium gives a character without a glyph a height of 0.001.
_MAX_NOTDEF_SEGMENTS = 24  # The glyph for a missing character is a box, at most with a cross.
_UNPAINTED = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_PICTOGRAM_FONT = re.compile(r"(?i)ding|symbol")


class Character(NamedTuple):
    """A character that may lack its glyph."""

    font: str
    embedded: bool
    code: int
    run: int  # The address of its text object.
    box: tuple[float, float, float, float]  # Left, bottom, right and top, in the page's units.
    outline: tuple[float, ...]  # This is empty if the glyph is certainly missing.


def missing_characters(page: Any) -> tuple[list[Character], int]:
    """Return the characters that have no glyph, and the number of all the page's characters.

    This changes the page, so it must have been drawn already.
    """
    _widen_empty_runs(page.raw, raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject)
    text = page.get_textpage()
    count = text.count_chars()
    stride = min(1 + count // _SAMPLES, _MAX_STRIDE)
    examiner = _Examiner(text.raw)
    if not any(map(examiner.suspect, range(0, count, stride))):
        return [], count
    suspects = list(filter(None, map(examiner.suspect, range(count))))
    # Different letters have the same outline only if it is the font's box for a missing one.
    codes = defaultdict(set)
    for each in suspects:
        codes[each.font, each.outline].add(each.code)
    missing = [
        each
        for each in suspects
        if not each.outline or len(codes[each.font, each.outline]) > _STRAY
    ]
    return missing, count


def beyond_strays(missing: list[Character], count: int, is_blank: bool) -> list[Character]:
    """Return the missing characters that matter, on a page of `count` characters.

    A low code of unknown meaning is usually a space or a tab, unless most of the page is missing.
    """
    printable = [each for each in missing if each.code > ord(" ")]
    if is_blank and printable:
        return missing
    if 2 * len(missing) <= count:
        missing = printable
    codes = defaultdict(set)
    for each in missing:
        codes[each.font].add(each.code)
    return [each for each in missing if len(codes[each.font]) > _STRAY]


def font_name(stored: bytes) -> str:
    """Return a font's name without the tag of a subset, which PDFium does not always keep."""
    return re.sub(r"^.{6}\+", "", stored.decode("latin-1"))


def _widen_empty_runs(holder: Any, count_objects: Any, get_object: Any) -> None:
    """Give a stroke to each text object of no width, which PDFium's text page would omit.

    A file that places each character by itself has only such objects if its font is missing.
    """
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    for index in range(count_objects(holder)):
        item = get_object(holder, index)
        kind = raw.FPDFPageObj_GetType(item)
        if kind == raw.FPDF_PAGEOBJ_FORM:
            _widen_empty_runs(item, raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject)
        if kind != raw.FPDF_PAGEOBJ_TEXT:
            continue
        raw.FPDFPageObj_GetBounds(item, left, bottom, right, top)
        if right.value - left.value > 0.01:
            continue
        if raw.FPDFTextObj_GetTextRenderMode(item) not in _UNPAINTED:
            raw.FPDFTextObj_SetTextRenderMode(item, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(item, 1)
            raw.FPDFPageObj_Transform(item, 1, 0, 0, 1, 0, 0)  # This computes its bounds again.


class _Examiner:
    """Examines the characters of one text page."""

    def __init__(self, text: Any) -> None:
        self._text = text
        self._edges = [ctypes.c_double() for _ in range(4)]
        self._matrix = raw.FS_MATRIX()

    def suspect(self, index: int) -> Character | None:
        """Return the character at `index`, unless it was drawn or is not meant to be."""
        code = raw.FPDFText_GetUnicode(self._text, index)
        unmapped = raw.FPDFText_HasUnicodeMapError(self._text, index) == 1
        if not unmapped and not (code <= 0x10FFFF and chr(code).isalnum()):
            return None
        height = self._glyph_height(index)
        has_glyph = height is not None and height > _FLAT
        if has_glyph and code < 128 and not unmapped:
            return None
        run = raw.FPDFText_GetTextObject(self._text, index)
        if not run or raw.FPDFTextObj_GetTextRenderMode(run) in _UNPAINTED:
            return None
        font = raw.FPDFTextObj_GetFont(run)
        embedded = raw.FPDFFont_GetIsEmbedded(font) == 1
        if height is None and (unmapped or not _family(font)):
            has_glyph = True  # There is no way to tell.
        elif not has_glyph and not unmapped:
            has_glyph = bool(_glyph_path(font, code))  # PDFium may take it from another font.
        outline: tuple[float, ...] = ()
        if has_glyph:
            if embedded:
                return None
            if not unmapped:
                outline = tuple(_simple_outline(font, code))
                if not outline:
                    return None
            elif not _is_substitute(font):  # A substitute has other glyphs at the same numbers.
                return None
        box = raw.FS_RECTF()
        raw.FPDFText_GetLooseCharBox(self._text, index, box)
        return Character(
            font=_name(raw.FPDFFont_GetBaseFontName, font),
            embedded=embedded,
            code=code,
            run=ctypes.addressof(run.contents),
            box=(box.left, box.bottom, box.right, box.top),
            outline=outline,
        )

    def _glyph_height(self, index: int) -> float | None:
        """Return the glyph's height in ems, or None if the text is too diagonal to tell."""
        left, right, bottom, top = self._edges
        raw.FPDFText_GetCharBox(self._text, index, left, right, bottom, top)
        width = right.value - left.value
        height = top.value - bottom.value
        matrix = self._matrix
        raw.FPDFText_GetMatrix(self._text, index, matrix)
        # The box encloses the glyph's own box as the matrix has turned it. Solve for its height.
        upright = abs(matrix.a * matrix.d)
        sideways = abs(matrix.b * matrix.c)
        size = abs(raw.FPDFText_GetFontSize(self._text, index))
        if not size or abs(upright - sideways) <= 0.1 * (upright + sideways):
            return None
        return float((height * abs(matrix.a) - width * abs(matrix.b)) / (upright - sideways) / size)


def _glyph_path(font: Any, code: int) -> Any:
    return raw.FPDFFont_GetGlyphPath(font, code, 1)


def _simple_outline(font: Any, code: int) -> Iterator[float]:
    """Yield the coordinates of a glyph that is simple enough to be the box for a missing one."""
    path = _glyph_path(font, code)
    count = raw.FPDFGlyphPath_CountGlyphSegments(path)
    if count > _MAX_NOTDEF_SEGMENTS:
        return
    x, y = ctypes.c_float(), ctypes.c_float()
    for index in range(count):
        raw.FPDFPathSegment_GetPoint(raw.FPDFGlyphPath_GetGlyphPathSegment(path, index), x, y)
        yield x.value
        yield y.value


def _is_substitute(font: Any) -> bool:
    """Say whether another typeface stands in for a font of letters. A Type 3 font has no family."""
    family = _family(font).replace(" ", "").lower()
    name = _name(raw.FPDFFont_GetBaseFontName, font).replace(" ", "").lower()
    return bool(family) and not name.startswith(family) and not _PICTOGRAM_FONT.search(name)


def _family(font: Any) -> str:
    return _name(raw.FPDFFont_GetFamilyName, font)


def _name(getter: Any, font: Any) -> str:
    buffer = ctypes.create_string_buffer(256)
    getter(font, buffer, len(buffer))
    return font_name(buffer.value)

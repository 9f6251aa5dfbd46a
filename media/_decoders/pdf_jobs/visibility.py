"""Telling whether characters that were not drawn would have been seen.

Text may be white, clipped, off the page, in a hidden layer or under a scan. PDFium knows all of
that when it draws. So the page is drawn with a solid block for each character and again with
nothing for it, and the characters count where the two differ.
"""

import ctypes
import io
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Name
from PIL import Image, ImageChops
from pypdfium2 import raw

from media._decoders.pdf_jobs.drawing import draw, open_document
from media._decoders.pdf_jobs.glyphs import Character, font_name

_SIDE = 800  # Pixels.
_CONTRAST = 16  # Levels.
_FONT_TYPES = (Name.Type0, Name.Type1, Name.MMType1, Name.Type3, Name.TrueType)


def visible_characters(single_page: io.BytesIO, missing: list[Character]) -> list[Character]:
    """Return those of `missing` that belong to a text object of which some part would show."""
    fonts = {each.font for each in missing}
    with open_document(_with_glyph(single_page, fonts, b"")) as document:
        without = _picture(document[0])
    with open_document(_with_glyph(single_page, fonts, b"0 0 500 700 re f")) as document:
        page = document[0]
        difference = ImageChops.difference(_picture(page), without)
        changed = difference.point(lambda level: 255 * (level > _CONTRAST))
        runs = {each.run for each in missing if changed.crop(_pixel_box(page, each)).getbbox()}
    return [each for each in missing if each.run in runs]


def _with_glyph(single_page: io.BytesIO, fonts: set[str], path: bytes) -> io.BytesIO:
    """Return the file with each of `fonts` replaced by one whose every glyph is `path`."""
    single_page.seek(0)
    with pikepdf.open(single_page) as pdf:
        replacement = Dictionary(
            Type=Name.Font,
            Subtype=Name.Type3,
            FontBBox=[0, 0, 500, 700],
            FontMatrix=[0.001, 0, 0, 0.001, 0, 0],
            CharProcs=Dictionary(glyph=pdf.make_stream(b"500 0 0 0 500 700 d1 " + path)),
            Encoding=Dictionary(Differences=[0, *[Name.glyph] * 256]),
            FirstChar=0,
            LastChar=255,
            Widths=[500] * 256,  # A character of two bytes is then one em wide, as CJK is.
        )
        for item in list(pdf.objects):
            _replace_fonts(item, fonts, pdf.make_indirect(replacement))
        file = io.BytesIO()
        pdf.save(file, compress_streams=False, stream_decode_level=pikepdf.StreamDecodeLevel.none)
    return file


def _replace_fonts(item: Any, fonts: set[str], replacement: Dictionary) -> None:
    """Replace the fonts in `item`, and in the dictionaries that are written inside it."""
    if not isinstance(item, Dictionary | pikepdf.Stream):
        return
    for key, value in list(item.items()):
        if isinstance(value, Dictionary) and _font_names(value) & fonts:
            item[key] = replacement
        elif isinstance(value, Dictionary) and not value.is_indirect:
            _replace_fonts(value, fonts, replacement)


def _font_names(font: Dictionary) -> set[str]:
    """Return the names by which PDFium may know a font, or none if this is no font."""
    if font.get("/Subtype") not in _FONT_TYPES:
        return set()
    descendants = font.get("/DescendantFonts")
    parts: list[Any] = [font]
    if isinstance(descendants, Array):
        parts += descendants.as_list()
    names = [part.get("/BaseFont") for part in parts if isinstance(part, Dictionary)]
    spelled = {bytes(name) for name in names if isinstance(name, Name | pikepdf.String)}
    return {font_name(name.removeprefix(b"/")) for name in spelled} or {""}


def _picture(page: Any) -> Image.Image:
    return Image.frombytes("RGB", (_SIDE, _SIDE), draw(page, _SIDE, _SIDE), "raw", "BGRX")


def _pixel_box(page: Any, character: Character) -> tuple[int, int, int, int]:
    columns, rows = [], []
    x, y = ctypes.c_int(), ctypes.c_int()
    for corner in (character.box[:2], character.box[2:]):
        raw.FPDF_PageToDevice(page, 0, 0, _SIDE, _SIDE, 0, *corner, x, y)
        columns.append(min(max(x.value, -2), _SIDE + 2))
        rows.append(min(max(y.value, -2), _SIDE + 2))
    return min(columns) - 1, min(rows) - 1, max(columns) + 1, max(rows) + 1

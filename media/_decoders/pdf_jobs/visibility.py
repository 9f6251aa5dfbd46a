"""Telling whether characters that were not drawn would have been seen, in the PDF worker process.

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
from media._decoders.pdf_jobs.glyphs import SuspectCharacter, font_name

_SIDE_PIXELS = 800
_CONTRAST_THRESHOLD = 16  # A pixel has changed if a channel differs by more than this.
_EMPTY_GLYPH = b""
_SOLID_GLYPH = b"0 0 500 700 re f"
_FONT_TYPES = (Name.Type0, Name.Type1, Name.MMType1, Name.Type3, Name.TrueType)


def visible_characters(
    single_page: io.BytesIO, missing: list[SuspectCharacter]
) -> list[SuspectCharacter]:
    """Return those of `missing` that belong to a text object of which some part would show."""
    fonts = {character.font for character in missing}
    with open_document(_with_glyph(single_page, fonts, _EMPTY_GLYPH)) as document:
        without_glyphs = _draw_image(document[0])
    visible_objects = set()
    with open_document(_with_glyph(single_page, fonts, _SOLID_GLYPH)) as document:
        page = document[0]
        difference = ImageChops.difference(_draw_image(page), without_glyphs)
        changed = difference.point(lambda value: 255 if value > _CONTRAST_THRESHOLD else 0)
        for character in missing:
            if changed.crop(_pixel_box(page, character)).getbbox() is not None:
                visible_objects.add(character.text_object_address)
    return [character for character in missing if character.text_object_address in visible_objects]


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
    raw_names = {bytes(name) for name in names if isinstance(name, Name | pikepdf.String)}
    return {font_name(name.removeprefix(b"/")) for name in raw_names} or {""}


def _draw_image(page: Any) -> Image.Image:
    pixels = draw(page, _SIDE_PIXELS, _SIDE_PIXELS)
    return Image.frombytes("RGB", (_SIDE_PIXELS, _SIDE_PIXELS), pixels, "raw", "BGRX")


def _pixel_box(page: Any, character: SuspectCharacter) -> tuple[int, int, int, int]:
    """Return the character's box in the drawn image, with a margin of one pixel."""
    left, bottom, right, top = character.box
    columns = []
    rows = []
    x = ctypes.c_int()
    y = ctypes.c_int()
    for page_x, page_y in ((left, bottom), (right, top)):
        raw.FPDF_PageToDevice(page, 0, 0, _SIDE_PIXELS, _SIDE_PIXELS, 0, page_x, page_y, x, y)
        # A corner that is far off the page is moved to just outside it, to keep the box small.
        columns.append(min(max(x.value, -2), _SIDE_PIXELS + 2))
        rows.append(min(max(y.value, -2), _SIDE_PIXELS + 2))
    return min(columns) - 1, min(rows) - 1, max(columns) + 1, max(rows) + 1

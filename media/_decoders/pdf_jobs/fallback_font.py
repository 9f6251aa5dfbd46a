"""Lending PDFium an installed font that has Greek, Cyrillic and the accented Latin letters.

Viewers ask the system for any font with the letters. PDFium looks only for a font of the same name,
and its built-in substitutes have little more than the letters of Western Europe.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pypdfium2 import raw

from media._decoders.pdf_jobs.glyphs import Character

_NAMES = (b"Liberation Sans", b"Arial", b"Noto Sans", b"DejaVu Sans", b"DejaVu Sans Book")
_END_OF_CYRILLIC = 0x530
_CHARSETS_KEPT = (
    raw.FXFONT_SYMBOL_CHARSET,
    raw.FXFONT_SHIFTJIS_CHARSET,
    raw.FXFONT_HANGEUL_CHARSET,
    raw.FXFONT_GB2312_CHARSET,
    raw.FXFONT_CHINESEBIG5_CHARSET,
)


class FallbackFont:
    """Wraps PDFium's search for installed fonts. Make one in a process, and keep it."""

    def __init__(self) -> None:
        self._enabled = False
        self._system = raw.FPDF_GetDefaultSystemFontInfo()
        # A field is a view of the struct, so the original function is read from a copy.
        self._original = raw.FPDF_SYSFONTINFO.from_buffer_copy(self._system.contents)
        self._callback = type(self._original.MapFont)(self._map_font)
        self._system.contents.MapFont = self._callback
        raw.FPDF_SetSystemFontInfo(self._system)

    def would_help(self, missing: list[Character]) -> bool:
        """Say whether the font is yet to be tried, and can be expected to have these characters."""
        codes = [each.code for each in missing if each.code > ord(" ")]
        if self._enabled or not codes:
            return False
        return all(0x80 <= code < _END_OF_CYRILLIC for code in codes)

    @contextmanager
    def enabled(self) -> Iterator[None]:
        """Use it for every font that is loaded meanwhile and is neither embedded nor installed."""
        self._enabled = True
        try:
            yield
        finally:
            self._enabled = False

    def _map_font(self, system: Any, weight: int, italic: int, charset: int, *rest: Any) -> Any:
        found = self._original.MapFont(system, weight, italic, charset, *rest)
        if found or not self._enabled or charset in _CHARSETS_KEPT:
            return found
        return next(filter(None, (self._original.GetFont(system, name) for name in _NAMES)), None)

"""Lending PDFium an installed font that has Greek, Cyrillic and the accented Latin letters.

Viewers ask the system for any font with the letters. PDFium looks only for a font of the same name,
and its built-in substitutes have little more than the letters of Western Europe. Only the PDF
worker process imports this module, which installs the hook.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pypdfium2 import raw

from media._decoders.pdf_jobs.glyphs import SuspectCharacter

_FONT_NAMES = (b"Liberation Sans", b"Arial", b"Noto Sans", b"DejaVu Sans", b"DejaVu Sans Book")
_END_OF_CYRILLIC = 0x530
_EXCLUDED_CHARSETS = (
    raw.FXFONT_SYMBOL_CHARSET,
    raw.FXFONT_SHIFTJIS_CHARSET,
    raw.FXFONT_HANGEUL_CHARSET,
    raw.FXFONT_GB2312_CHARSET,
    raw.FXFONT_CHINESEBIG5_CHARSET,
)


class _FallbackFont:
    """A hook around PDFium's search for installed fonts. A process must make one, and keep it."""

    def __init__(self) -> None:
        self._enabled = False
        self._system = raw.FPDF_GetDefaultSystemFontInfo()
        # A field is a view of the struct, so the original function is read from a copy.
        self._original = raw.FPDF_SYSFONTINFO.from_buffer_copy(self._system.contents)
        self._callback = type(self._original.MapFont)(self._map_font)
        self._system.contents.MapFont = self._callback
        raw.FPDF_SetSystemFontInfo(self._system)

    def would_help(self, missing: list[SuspectCharacter]) -> bool:
        """Say whether the font is yet to be tried, and is likely to have these characters."""
        codes = [character.code for character in missing if character.code > ord(" ")]
        if self._enabled or not codes:
            return False
        return all(0x80 <= code < _END_OF_CYRILLIC for code in codes)

    @contextmanager
    def enabled(self) -> Iterator[None]:
        """Stand in for every font loaded meanwhile that is neither embedded nor installed."""
        self._enabled = True
        try:
            yield
        finally:
            self._enabled = False

    def _map_font(self, system: Any, weight: int, italic: int, charset: int, *rest: Any) -> Any:
        """Return the font that PDFium's own search finds, or else the fallback if it applies."""
        font = self._original.MapFont(system, weight, italic, charset, *rest)
        if font or not self._enabled or charset in _EXCLUDED_CHARSETS:
            return font
        for name in _FONT_NAMES:
            font = self._original.GetFont(system, name)
            if font:
                return font
        return None


FALLBACK_FONT = _FallbackFont()

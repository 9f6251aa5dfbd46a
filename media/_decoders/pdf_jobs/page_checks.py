"""Refusing a page that was drawn without its contents or its text, in the PDF worker process."""

import re
from typing import Any, BinaryIO

from media._decoders.pdf_jobs import contents, glyphs
from media._decoders.pdf_jobs.fallback_font import FALLBACK_FONT
from media._decoders.pdf_jobs.page_copies import single_page_pdf
from media._decoders.pdf_jobs.page_tree import open_page
from media._decoders.pdf_jobs.visibility import visible_characters
from media._errors import MediaError


class NeedsFallbackFont(Exception):
    """The page lacks characters that the fallback font should have, so it must be drawn again."""


def check_drawn_page(file: BinaryIO, index: int, page: Any, *, is_blank: bool) -> None:
    """Refuse a page that was drawn without its contents, or without text that would be seen.

    Raise NeedsFallbackFont instead if that font can be expected to supply the text.
    """
    stated_count = len(page.pdf)
    if is_blank:
        _check_contents(file, index, stated_count, page)
    missing, num_characters = glyphs.missing_characters(page)
    significant = glyphs.significant_characters(missing, num_characters, is_blank)
    if not significant and not FALLBACK_FONT.would_help(missing):
        return
    # Telling which of them would be seen takes two more drawings, so it is left until now.
    single_page = single_page_pdf(file, index, stated_count)
    if single_page is not None:
        missing = visible_characters(single_page, missing)
    if FALLBACK_FONT.would_help(missing):
        raise NeedsFallbackFont
    significant = glyphs.significant_characters(missing, num_characters, is_blank)
    if significant:
        raise MediaError(f"the page's text cannot be drawn: {_explain(significant[0])}")


def _explain(character: glyphs.SuspectCharacter) -> str:
    """Return why the character has no glyph, and what the caller can do about it."""
    # The name comes from the file, so only a short and plain form of it is sent back.
    name = re.sub(r"[^A-Za-z0-9]+", "-", character.font)[:64].strip("-") or "(unnamed)"
    if character.embedded:
        return f"its embedded font {name} is damaged or lacks glyphs; export the PDF again"
    return (
        f"the font {name} is not embedded or is damaged, and no installed font can replace it; "
        "embed the fonts in the PDF, or install that font where Foveal runs (Noto CJK serves for "
        "Chinese, Japanese and Korean, and Liberation Sans for Greek and Cyrillic)"
    )


def _check_contents(file: BinaryIO, index: int, stated_count: int, page: Any) -> None:
    """Refuse a page that came out blank because its contents cannot be read."""
    if contents.has_unreadable_image(page):
        raise MediaError("the page is damaged: its image cannot be decoded")
    with open_page(file, index, stated_count) as (_, original):
        if original is not None and contents.has_lost_contents(original):
            raise MediaError("the page is damaged: its contents are missing or cannot be read")

"""Grouping the characters of a page's text layer into words, in the PDF worker process."""

import statistics
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from media._decoders.pdf_jobs.characters import Character, page_characters
from media._decoders.pdf_jobs.placement import Placement
from media._decoders.pdf_layout import PdfWord

# These distances are in ems.
_MAX_LETTER_GAP = 0.6
_MAX_JOINED_GAP = 0.14
_MAX_OVERLAP = 0.35
_MIN_SCRIPT_SHIFT = 0.08
_MAX_SCRIPT_SHIFT = 0.65
_MAX_SCRIPT_SIZE = 0.87
_MIN_SCRIPT_SIZE = 0.45  # A smaller letter follows a drop cap.
_DESCENT = 0.2
_FIRST_UNSPACED_CHARACTER = "\u0900"  # Many scripts from here on have gaps within their words.

_Script = Literal["", "sup", "sub"]


class _Run(NamedTuple):
    """A word's characters. `base` is the character that an exponent or an index belongs to."""

    characters: list[Character]
    base: Character
    script: _Script
    is_joined: bool


def page_words(page: Any) -> list[PdfWord]:
    """Return the words of the page's text layer, in the order in which they are stored."""
    runs: list[_Run] = []
    for character in page_characters(page):
        _extend(runs, character)
    placement = Placement(page)
    return [_word(word, placement) for run in runs for word in _split_at_gaps(run)]


def _split_at_gaps(run: _Run) -> list[_Run]:
    """Split a run at the narrow spaces that PDFium overlooks, unless all its letters are spaced."""
    characters = run.characters
    gaps = [(after.start - before.end) / after.style.size for before, after in pairwise(characters)]
    min_gap = max(0, statistics.median_low(gaps or [0])) + _MAX_JOINED_GAP
    runs = [run._replace(characters=characters[:1])]
    for (before, after), gap in zip(pairwise(characters), gaps, strict=True):
        is_alphabetic = max(before.text, after.text) < _FIRST_UNSPACED_CHARACTER
        if gap > min_gap and is_alphabetic and before.style.size == after.style.size:
            runs.append(run._replace(characters=[], is_joined=False))
        runs[-1].characters.append(after)
    return runs


def _extend(runs: list[_Run], character: Character) -> None:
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

    is_initial = len(run.characters) == 1 and last.text.isupper() and character.text.isalpha()
    if is_initial and character.style.size < _MIN_SCRIPT_SIZE * em and gap < 0.3 and 0 < shift < 1:
        runs[-1] = _Run([last, character], character, "", is_joined=False)
        return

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
    heights = [
        (corner / style.direction).imag
        for character in run.characters
        if character.style.size * _MIN_SCRIPT_SIZE <= style.size  # This leaves out a drop cap.
        for corner in character.ink
    ]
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

"""Decides which words of a PDF's text layer can be trusted. It runs in a worker thread.

A word is dropped if nothing shows where it stands, or if its font's characters are not those that
the font draws. What is drawn there is then left to OCR.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
from msgspec.structs import replace
from rapidfuzz import fuzz

import media
from frontends._commands.convert.boxes import Box, around
from frontends._commands.convert.page import TICKED, UNTICKED
from frontends._commands.convert.tokens import squash
from frontends._commands.convert.witness import ink, ocr
from frontends._commands.convert.witness.ocr import LineOcr, Pixels

_NUM_SAMPLES_PER_FONT = 2
_NUM_RECENT_WORDS = 4
_MIN_SAMPLE_LETTERS = 5
_MAX_SAMPLE_LETTERS = 30
_MIN_SIMILARITY = 65  # This is out of 100.
# Office programs set bullets and check boxes in Symbol and Wingdings, with these private codes.
_SYMBOLS = str.maketrans(
    dict.fromkeys("\uf0b7\uf0a7\uf076\uf0d8\uf06c\uf06e", "•")
    | dict.fromkeys("\uf0fe\uf0fd\uf078☑", TICKED)
    | dict.fromkeys("\uf0a8\uf06f\uf071\uf072", UNTICKED)
    | {"\uf0fc": "✓", "\xad": "-", "\u200b": "", "\ufeff": ""}
)
_UNKNOWN_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
_ACCENTED = re.compile("[\xa8\xb4\xb8\xc0-\xd6\xd8-\xf6\xf8-\xff]")
_PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]+")  # These include ligatures.


def in_pixels(rectangle: tuple[float, float, float, float], size: tuple[int, int]) -> Box:
    """Return the box of a layout's rectangle, in an image of this size."""
    left, top, right, bottom = rectangle
    width, height = size
    return Box(left * width, top * height, right * width, bottom * height)


def legible_words(words: list[media.PdfWord]) -> list[media.PdfWord]:
    """Return the words on the page whose characters are all known, in their usual forms.

    A word that is printed twice in one place, as for a shadow, comes once.
    """
    legible: list[media.PdfWord] = []
    boxes_by_text: dict[str, list[Box]] = defaultdict(list)
    for word in words:
        text = word.text.translate(_SYMBOLS)
        text = _PRESENTATION_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
        box = in_pixels(word.box, (10_000, 10_000))
        if not text or _UNKNOWN_CHARACTER.search(text) or not Box(0, 0, 10_000, 10_000).holds(box):
            continue
        if any(box.share_in(other) > 0.7 for other in boxes_by_text[text][-200:]):
            continue
        if any(_repeats_part(word, other) for other in legible[-_NUM_RECENT_WORDS:]):
            continue
        boxes_by_text[text].append(box)
        legible.append(replace(word, text=unicodedata.normalize("NFC", text)))
    return legible


def _repeats_part(word: media.PdfWord, other: media.PdfWord) -> bool:
    """Say whether a word is a piece of the other that is printed again, as for bold type."""
    if len(word.text) < 2 or word.text not in other.text or word.is_hidden != other.is_hidden:
        return False
    box, other_box = (in_pixels(item.box, (10_000, 10_000)) for item in (word, other))
    return box.share_in(other_box) > 0.9


def sound_words(
    line_ocr: LineOcr, image: Pixels, words: list[media.PdfWord]
) -> list[media.PdfWord]:
    """Return those of the legible words that are painted, in a font that draws what it says."""
    size = (image.shape[1], image.shape[0])
    painted = [
        word
        for word in words
        if not word.is_hidden and ink.is_painted(image, in_pixels(word.ink_box, size))
    ]
    samples_by_font = defaultdict(list)
    for sample in _samples(painted, size):
        samples_by_font[sample[0].font].append(sample)
    garbled_fonts = set()
    for font, samples in samples_by_font.items():
        samples.sort(key=lambda sample: len(_letters(sample)), reverse=True)
        if all(_is_garbled(line_ocr, image, sample) for sample in samples[:_NUM_SAMPLES_PER_FONT]):
            garbled_fonts.add(font)
    garbled_fonts |= _symbol_fonts(word for word in painted if word.font not in samples_by_font)
    return [word for word in painted if word.font not in garbled_fonts]


def _symbol_fonts(words: Iterable[media.PdfWord]) -> set[str]:
    """Return the fonts that mostly claim accented letters, and yet never write a word."""
    texts: dict[str, str] = defaultdict(str)
    for word in words:
        texts[word.font] += word.text
    return {font for font, text in texts.items() if len(_ACCENTED.findall(text)) > len(text) / 2}


def unknown_symbols(words: list[media.PdfWord], sound: list[media.PdfWord]) -> list[media.PdfWord]:
    """Return the short words that are not sound, unless such words are much of the page."""
    sound_boxes = {word.box for word in sound}
    unknown = [word for word in words if word.box not in sound_boxes and not word.is_hidden]
    if len(unknown) > len(words) / 3:
        return []
    return [word for word in unknown if len(word.text) <= 3]


def _letters(sample: list[media.PdfWord]) -> str:
    return "".join(word.text for word in sample)


def _samples(words: list[media.PdfWord], size: tuple[int, int]) -> Iterator[list[media.PdfWord]]:
    """Yield runs of neighbouring words in one font, each long enough to judge that font by."""
    for _, group in groupby(words, lambda word: (word.font, word.degrees)):
        sample: list[media.PdfWord] = []
        for word in group:
            if word.degrees % 90 or not re.search(r"[^-._\s]", word.text):
                continue
            if sample:
                box = in_pixels(word.box, size)
                last = in_pixels(sample[-1].box, size)
                along, across = box.x_overlap(last), box.y_overlap(last)
                if word.degrees % 180:
                    along, across = across, along
                if across <= 0 or along < -across or len(_letters(sample)) > _MAX_SAMPLE_LETTERS:
                    if len(_letters(sample)) >= _MIN_SAMPLE_LETTERS:
                        yield sample
                    sample = []
            sample.append(word)
        if len(_letters(sample)) >= _MIN_SAMPLE_LETTERS:
            yield sample


def _is_garbled(line_ocr: LineOcr, image: Pixels, sample: list[media.PdfWord]) -> bool:
    """Say whether OCR reads something else where the sample is drawn."""
    size = (image.shape[1], image.shape[0])
    box = around(in_pixels(word.ink_box, size) for word in sample)
    margin = 0.2 * min(box.width, box.height)
    quad = np.roll(ocr.quad_of(box.grown(margin, margin)), -(sample[0].degrees // 90), axis=0)
    [line] = line_ocr.read_lines(image, [quad])
    stored = _letters(sample)
    if fuzz.ratio(squash(stored), squash(line.text)) >= _MIN_SIMILARITY:
        return False
    if line.confidence > 0.97:
        return True
    # OCR fails on a script that it does not know, and on very small print.
    return line_ocr.knows_letters_of(stored) and min(box.width, box.height) >= 12

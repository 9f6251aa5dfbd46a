"""Finds the words on a page that a block's text stands for, without the help of its box."""

import bisect
from collections.abc import Container
from itertools import accumulate

from rapidfuzz import fuzz

from frontends._commands.convert.checks import lines
from frontends._commands.convert.page import Block
from frontends._commands.convert.tokens import squash, without_commands
from frontends._commands.convert.witness.words import Witness, Word

# Similarities are out of 100.
_MIN_SIMILARITY = 60
_MIN_SHORT_SIMILARITY = 85
_TAKEN = "\0"


class TextSearch:
    """Holds a page's words as one text. `lines` has them in the likeliest order of reading."""

    def __init__(self, witness: Witness) -> None:
        if witness.name == "ocr":
            paragraphs = lines.paragraphs_of(witness.words, witness.rules)
            self.lines = [line for paragraph in paragraphs for line in paragraph]
        else:
            self.lines = lines.stored_lines(witness.words)
        self._words = [word for line in self.lines for word in lines.in_spoken_order(line)]

    def find(self, block: Block, taken: Container[Word]) -> list[Word]:
        """Return the words that are most like the block's text, other than the taken ones."""
        search = _table_words if block.kind == "table" else _best_stretch
        return search(squashed(block), self._words, taken)


def squashed(block: Block) -> str:
    """Return the letters and digits that the page would show for this block."""
    return squash(without_commands(block.text))


def _table_words(text: str, words: list[Word], taken: Container[Word]) -> list[Word]:
    """Return the free words in the area of the lines that are most like a table's text."""
    in_rows = [word for line in lines.lines_of(words) for word in line]
    stored = sorted(words, key=lambda word: word.order)
    found = _best_stretch(text, stored, taken) or _best_stretch(text, in_rows, taken)
    if not found:
        return []
    area = lines.box_around(found)
    return [word for word in words if word not in taken and area.holds(word.box)]


def _best_stretch(text: str, words: list[Word], taken: Container[Word]) -> list[Word]:
    """Return the run of free words that is most like the text, or none if no run is like it."""
    pieces = [squash(word.text) for word in words]
    page_text = "".join(
        _TAKEN * len(piece) if word in taken else piece
        for word, piece in zip(words, pieces, strict=True)
    )
    if not text or not page_text:
        return []
    ends = list(accumulate(map(len, pieces)))
    # An exact match must be of whole words, or the page number "1" would be found in "1990".
    boundaries = {0, *ends}
    start = page_text.find(text)
    while start >= 0 and not {start, start + len(text)} <= boundaries:
        start = page_text.find(text, start + 1)
    end = start + len(text)
    if start < 0:
        min_similarity = _MIN_SIMILARITY if len(text) > 20 else _MIN_SHORT_SIMILARITY
        match = fuzz.partial_ratio_alignment(text, page_text, score_cutoff=min_similarity)
        if match is None or len(text) < 6:
            return []
        start = match.dest_start
        end = match.dest_end
    middles = [word_end - len(piece) / 2 for word_end, piece in zip(ends, pieces, strict=True)]
    stretch = words[bisect.bisect_right(middles, start) : bisect.bisect_left(middles, end)]
    return [word for word in stretch if word not in taken]

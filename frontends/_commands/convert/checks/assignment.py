"""Decides which of the witness's words belong to each of the model's blocks."""

import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from rapidfuzz import fuzz

from frontends._commands.convert.checks import lines
from frontends._commands.convert.page import Block
from frontends._commands.convert.tokens import squash, without_commands
from frontends._commands.convert.witness.words import Witness, Word

_MARGIN_PIXELS = 5  # The model gives boxes in 500ths of the page, which is about this much.
# Similarities are out of 100.
_MIN_ALIGNED_SIMILARITY = 60
_MIN_ADOPTED_SIMILARITY = 85
_TAKEN = "\0"


def assign_words(blocks: Sequence[Block], witness: Witness) -> list[list[Word]]:
    """Return each block's words. No word is in two blocks, and some may be in none."""
    if any(block.box for block in blocks):
        owners = _owners_by_box(blocks, witness)
    else:
        owners = _owners_by_text(blocks, witness)
    words_by_block: list[list[Word]] = [[] for _ in blocks]
    for word in witness.words:
        if word in owners:
            words_by_block[owners[word]].append(word)
    return words_by_block


def _squashed(block: Block) -> str:
    return squash(without_commands(block.text))


def _owners_by_box(blocks: Sequence[Block], witness: Witness) -> dict[Word, int]:
    """Give each word to the block that covers it. Where boxes overlap, the text decides."""
    texts = [_squashed(block) for block in blocks]
    boxes = {
        index: block.box.grown(_MARGIN_PIXELS, _MARGIN_PIXELS / 2)
        for index, block in enumerate(blocks)
        if block.box
    }
    owners: dict[Word, int] = {}
    for line in lines.lines_of(witness.words):
        reach = lines.box_around(line)
        reach = reach.grown(0, 1.5 * reach.height)
        nearby = [index for index, box in boxes.items() if box.y_overlap(reach) > 0]
        for phrase in lines.phrases_of(line, witness.rules):
            text = squash(lines.text_of(phrase))
            similarities = {index: _similarity(text, texts[index]) for index in nearby}
            for word in phrase:
                covering = [index for index in nearby if boxes[index].holds(word.box)]
                if covering:
                    owners[word] = max(
                        covering,
                        key=lambda index: (
                            blocks[index].kind != "picture",
                            round(similarities[index] / 20),
                            -round(boxes[index].area / 5000),
                        ),
                    )

            # A box may end too soon, within the phrase or before its line.
            counts = Counter(owners[word] for word in phrase if word in owners)
            if counts:
                [(owner, _)] = counts.most_common(1)
            else:
                beside = [
                    index
                    for index in nearby
                    if boxes[index].x_overlap(lines.box_around(phrase)) > 0
                ]
                owner = max(beside, key=similarities.__getitem__, default=-1)
                if len(text) < 4 or similarities.get(owner, 0) < _MIN_ADOPTED_SIMILARITY:
                    continue
            for word in phrase:
                owners.setdefault(word, owner)
    return owners


def _similarity(phrase: str, text: str) -> float:
    """Return how well the phrase is found within the text."""
    if len(phrase) > len(text):
        return fuzz.ratio(phrase, text)
    return 100 if phrase in text else fuzz.partial_ratio(phrase, text)


def _owners_by_text(blocks: Sequence[Block], witness: Witness) -> dict[Word, int]:
    """Give each block the stretch of the page's text that is most like its own.

    Long blocks go first, as a short one could also match a part of a long one.
    """
    if witness.name == "ocr":
        page_lines = [
            line
            for paragraph in lines.paragraphs_of(witness.words, witness.rules)
            for line in paragraph
        ]
    else:
        page_lines = lines.stored_lines(witness.words)
    words = [word for line in page_lines for word in lines.in_spoken_order(line)]
    texts = [_squashed(block) for block in blocks]
    owners: dict[Word, int] = {}
    for index in sorted(range(len(blocks)), key=lambda index: -len(texts[index])):
        if blocks[index].kind == "table":
            found = _table_words(texts[index], witness.words, owners)
        else:
            found = _best_stretch(texts[index], words, owners)
        owners |= dict.fromkeys(found, index)

    # A stretch has only letters and digits to go by, so its ends may lack a bullet or a word.
    for line in page_lines:
        for phrase in lines.phrases_of(line, witness.rules, max_gap=2):
            owned = [word for word in phrase if word in owners]
            for word in phrase:
                if owned and word not in owners:
                    nearest = min(owned, key=lambda other: abs(other.box.x - word.box.x))
                    owners[word] = owners[nearest]
    return owners


def _table_words(text: str, words: list[Word], owners: dict[Word, int]) -> list[Word]:
    """Return the free words in the area of the lines that are most like a table's text."""
    in_rows = [word for line in lines.lines_of(words) for word in line]
    stored = sorted(words, key=lambda word: word.order)
    found = _best_stretch(text, stored, owners) or _best_stretch(text, in_rows, owners)
    if not found:
        return []
    area = lines.box_around(found)
    return [word for word in words if word not in owners and area.holds(word.box)]


def _best_stretch(text: str, words: list[Word], owners: dict[Word, int]) -> list[Word]:
    """Return the run of free words that is most like the text, or none if no run is like it."""
    pieces = [squash(word.text) for word in words]
    page_text = "".join(
        _TAKEN * len(piece) if word in owners else piece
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
        min_similarity = _MIN_ALIGNED_SIMILARITY if len(text) > 20 else _MIN_ADOPTED_SIMILARITY
        match = fuzz.partial_ratio_alignment(text, page_text, score_cutoff=min_similarity)
        if match is None or len(text) < 6:
            return []
        start = match.dest_start
        end = match.dest_end
    middles = [word_end - len(piece) / 2 for word_end, piece in zip(ends, pieces, strict=True)]
    stretch = words[bisect.bisect_right(middles, start) : bisect.bisect_left(middles, end)]
    return [word for word in stretch if word not in owners]

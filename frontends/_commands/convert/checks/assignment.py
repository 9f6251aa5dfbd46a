"""Decides which of the witness's words belong to each of the model's blocks."""

from collections import Counter
from collections.abc import Sequence

from rapidfuzz import fuzz

from frontends._commands.convert.checks import lines
from frontends._commands.convert.checks.search import TextSearch, squashed
from frontends._commands.convert.page import Block
from frontends._commands.convert.tokens import squash
from frontends._commands.convert.witness.words import Witness, Word

_MARGIN_PIXELS = 5  # The model gives boxes in 500ths of the page, which is about this much.
_MIN_ADOPTED_SIMILARITY = 85  # This is out of 100.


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


def _owners_by_box(blocks: Sequence[Block], witness: Witness) -> dict[Word, int]:
    """Give each word to the block that covers it. Where boxes overlap, the text decides."""
    texts = [squashed(block) for block in blocks]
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
    search = TextSearch(witness)
    owners: dict[Word, int] = {}
    for index in sorted(range(len(blocks)), key=lambda index: -len(blocks[index].text)):
        owners |= dict.fromkeys(search.find(blocks[index], owners), index)

    # A stretch has only letters and digits to go by, so its ends may lack a bullet or a word.
    for line in search.lines:
        for phrase in lines.phrases_of(line, witness.rules, max_gap=2):
            owned = [word for word in phrase if word in owners]
            for word in phrase:
                if owned and word not in owners:
                    nearest = min(owned, key=lambda other: abs(other.box.x - word.box.x))
                    owners[word] = owners[nearest]
    return owners

"""Moves the model's boxes to where their text stands.

On some pages the model reads every word right, and yet its boxes are several lines off.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from rapidfuzz import fuzz

import media
from frontends._commands.convert.boxes import Box
from frontends._commands.convert.checks import lines
from frontends._commands.convert.checks.search import TextSearch, squashed
from frontends._commands.convert.checks.text import best_lines
from frontends._commands.convert.page import Block
from frontends._commands.convert.tokens import squash
from frontends._commands.convert.witness.words import Witness, Word

# A fit is a similarity, out of 100.
_MIN_FIT = 88
_MAX_INVENTED_FIT = 45
_MIN_SHIFT_PIXELS = 15  # A box that is off by less still holds the middle of its lines.


def anchored(blocks: Sequence[Block], witness: Witness) -> list[Block]:
    """Return the blocks with true boxes, and without the invented ones.

    A block whose text is not found, such as a picture, moves with its neighbours.
    """
    if not any(block.box for block in blocks):
        return list(blocks)
    true_boxes = _true_boxes(blocks, witness)
    shifts = sorted(
        (block.box.y, true_boxes[index].y - block.box.y)
        for index, block in enumerate(blocks)
        if block.box and index in true_boxes
    )
    num_shifted = sum(abs(shift) > _MIN_SHIFT_PIXELS for _, shift in shifts)
    result = []
    for index, block in enumerate(blocks):
        box = true_boxes.get(index, block.box)
        if box and index not in true_boxes and num_shifted > max(2, len(shifts) / 2):
            ys, offsets = zip(*shifts, strict=True)
            top_offset, bottom_offset = np.interp([box.top, box.bottom], ys, offsets).tolist()
            box = box._replace(top=box.top + top_offset, bottom=box.bottom + bottom_offset)
        if index in true_boxes or not _is_invented(replace(block, box=box), witness):
            result.append(replace(block, box=box))
    return result


def _true_boxes(blocks: Sequence[Block], witness: Witness) -> dict[int, Box]:
    """Return the box of each block whose text is on the page, by the block's index."""
    boxes = {}
    taken: set[Word] = set()
    misfits = []
    for index, block in enumerate(blocks):
        if block.kind in ("picture", "formula") or not squashed(block):
            continue
        inside = _words_in(block.box, witness) if block.box else []
        if not block.box or _fit(block, inside) < _MIN_FIT:
            misfits.append(index)
        elif taken.isdisjoint(inside):  # Otherwise the model has written this block twice.
            boxes[index] = block.box
            taken.update(inside)
    if not misfits:
        return boxes

    search = TextSearch(witness)
    # Long blocks go first, as a short one could also match a part of a long one.
    for index in sorted(misfits, key=lambda index: -len(blocks[index].text)):
        media.check_cancelled()
        found = search.find(blocks[index], taken)
        if not found or _fit(blocks[index], found) < _MIN_FIT or not _stand_apart(found, witness):
            continue
        box = lines.box_around(found)
        own_box = blocks[index].box
        # If its own box holds the text, then the model has only stopped short.
        boxes[index] = own_box if own_box and box.share_in(own_box.grown(8, 8)) > 0.9 else box
        taken.update(found)
    return boxes


def _is_invented(block: Block, witness: Witness) -> bool:
    """Say whether a text lies over words that it has nothing to do with.

    For a script that the model cannot read, its text is as unlike them, but its box is right.
    """
    if not block.box or block.kind in ("picture", "formula", "table"):
        return False
    words = _words_in(block.box, witness)
    if sum(word.is_sure for word in words) <= len(words) / 2:
        return False
    true_box = lines.box_around(words)
    is_tight = block.box.share_in(true_box.grown(8, 8)) > 0.75 and _stand_apart(words, witness)
    return not is_tight and _fit(block, words) < _MAX_INVENTED_FIT


def _words_in(box: Box, witness: Witness) -> list[Word]:
    box = box.grown(5, 2)
    return [word for word in witness.words if box.holds(word.box)]


def _stand_apart(words: list[Word], witness: Witness) -> bool:
    """Say whether the words could be a block: not a piece of a line, nor spread over columns."""
    reach = lines.box_around(words).grown(lines.text_height(words) / 2, 0)
    num_touched = sum(
        word.box.share_in(reach) > 0 and reach.top < word.box.y < reach.bottom
        for word in witness.words
    )
    return num_touched <= 1.3 * len(words)


def _fit(block: Block, words: list[Word]) -> float:
    """Return how like the block's text these words are."""
    ordered = [lines.in_spoken_order(line) for line in best_lines(words, block.text)]
    return fuzz.ratio(squashed(block), squash(" ".join(map(lines.text_of, ordered))))

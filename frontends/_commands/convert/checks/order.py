"""Puts blocks in reading order, where the model has given none or a wrong one."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec.structs import replace

from frontends._commands.convert.boxes import Box, around
from frontends._commands.convert.checks import lines
from frontends._commands.convert.page import Block, Span
from frontends._commands.convert.witness.words import Witness

_MIN_PROSE_WORDS = 5


def in_best_order(blocks: list[Block], witness: Witness) -> list[Block]:
    """Return the blocks in the order in which most sentences run on from one to the next.

    The model's order wins a tie with that of the positions and that in which the PDF stores them.
    """
    boxes = [block.box for block in blocks if block.box]
    if len(boxes) < len(blocks):
        return blocks
    orders = [list(range(len(blocks))), lines.reading_order(boxes)]
    if witness.name != "ocr":
        orders.append(_stored_order(boxes, witness))
    return max(([blocks[index] for index in order] for order in orders), key=_continuity)


def _stored_order(boxes: list[Box], witness: Witness) -> list[int]:
    """Return the boxes' indices by their first words. An empty box follows the one before it."""
    stored = [word for word in witness.words if word.source == "layer"]
    places = [-1]
    for box in boxes:
        places.append(next((word.order for word in stored if box.holds(word.box)), places[-1]))
    return sorted(range(len(boxes)), key=places[1:].__getitem__)


def _continuity(blocks: list[Block]) -> int:
    """Count the paragraphs that start in mid-sentence just after one that stops in mid-sentence."""
    body = [block for block in blocks if _is_prose(block) or block.kind in ("heading", "list_item")]
    return sum(
        _is_prose(last) and _is_prose(block) and _runs_on(last, block)
        for last, block in pairwise(body)
    )


def _runs_on(last: Block, block: Block) -> bool:
    end = last.text[-1:]
    return (end.islower() or end in (",", "-")) and block.text[:1].islower()


def with_texts_under_headings(blocks: Iterable[Block]) -> list[Block]:
    """Put each of two headings that stand side by side before its own text.

    For example, "Bill to", "Ship to" and two addresses become two headings with an address each.
    """
    result = list(blocks)
    for index in range(len(result) - 3):
        left, right, left_text, right_text = result[index : index + 4]
        are_level = left.box and right.box and left.box.y_overlap(right.box) > 0
        if are_level and _heads(left, left_text) and _heads(right, right_text):
            result[index + 1] = left_text
            result[index + 2] = right
    return result


def _heads(heading: Block, text: Block) -> bool:
    """Say whether a block stands just above a much taller text, and starts where that does."""
    if not heading.box or not text.box or text.kind != "text":
        return False
    height = heading.box.height
    is_just_above = abs(text.box.top - heading.box.bottom) < height
    is_aligned = abs(text.box.left - heading.box.left) < height
    return is_just_above and is_aligned and text.box.height > 1.8 * height


def with_paragraphs_joined(blocks: Iterable[Block]) -> list[Block]:
    """Join each text to the one just above it, if a sentence runs on from that one."""
    result: list[Block] = []
    for block in blocks:
        last = result[-1] if result else Block("picture")
        if last.box and block.box and _is_prose(last) and block.kind == "text":
            is_next_line = last.box.x_overlap(block.box) > 0 and last.box.y_overlap(block.box) > -12
            if is_next_line and last.box.y < block.box.y and _runs_on(last, block):
                spans = (*last.spans, Span(" "), *block.spans)
                result[-1] = replace(last, spans=spans, box=around([last.box, block.box]))
                continue
        result.append(block)
    return result


def _is_prose(block: Block) -> bool:
    return block.kind == "text" and len(block.text.split()) >= _MIN_PROSE_WORDS


def with_blocks_placed(blocks: Sequence[Block], added: Iterable[Block]) -> list[Block]:
    """Return the blocks with more of them inserted by their boxes. One with no box goes last."""
    result = list(blocks)
    for block in added:
        result.insert(_place_for(block.box, result) if block.box and blocks else len(result), block)
    return result


def _place_for(box: Box, blocks: Sequence[Block]) -> int:
    """Return the index at which to insert a block with this box.

    It follows a short block on its left, such as a label, or else the nearest block above it.
    """
    boxes = {index: block.box for index, block in enumerate(blocks) if block.box}
    level = {
        index: other
        for index, other in boxes.items()
        if other.y_overlap(box) > 0.5 * min(other.height, box.height)
        and max(other.height, box.height) < 3 * min(other.height, box.height, 40)
    }
    on_left = [index for index, other in level.items() if other.x < box.x]
    if on_left:
        return max(on_left, key=lambda index: boxes[index].right) + 1
    if level:
        return min(level, key=lambda index: boxes[index].left)
    above = [
        index for index, other in boxes.items() if other.y < box.y and other.x_overlap(box) > 0
    ]
    if above:
        index = max(above, key=lambda index: (boxes[index].bottom, index))
        while (
            index + 1 in boxes
            and boxes[index + 1].y_overlap(boxes[index]) > 0
            and boxes[index + 1].y < box.top
        ):
            index += 1  # The rest of that block's line comes first.
        return index + 1
    below = [index for index, other in boxes.items() if other.x_overlap(box) > 0]
    if below:
        return min(below, key=lambda index: boxes[index].top)
    return max((index + 1 for index, other in boxes.items() if other.y < box.y), default=0)

"""Puts each value after its label, where the model has read a form or an invoice by columns.

    Invoice no.     418
    Date     03/11/2026

is otherwise written as "Invoice no.", "Date", "418" and "03/11/2026", often far apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.checks import lines
from frontends._commands.convert.checks.text import check_text
from frontends._commands.convert.page import Block
from frontends._commands.convert.tokens import squash
from frontends._commands.convert.witness.words import Witness

_MAX_LABEL_CHARACTERS = 40
_MAX_LINE_CHARACTERS = 60


class _ShortLine(NamedTuple):
    """A line that could be a label or a value, as a block of its own."""

    block: Block
    box: Box
    owner: int  # This is the index of the block that it is a line of.


def with_values_after_labels(blocks: Sequence[Block], witness: Witness) -> list[Block]:
    """Return the blocks with each value moved behind the label that stands on its left.

    A block of several lines is split only if all of them are labels or values.
    """
    lines_by_block = [_short_lines(block, index, witness) for index, block in enumerate(blocks)]
    values = _values_by_label(blocks, lines_by_block)
    paired = {*values, *values.values()}
    is_split = [bool(short) and paired.issuperset(short) for short in lines_by_block]
    values = {
        label: value
        for label, value in values.items()
        if is_split[label.owner] and is_split[value.owner]
    }
    moved = set(values.values())
    owners = {line.owner for line in (*values, *moved)}

    result = []
    for index, block in enumerate(blocks):
        if index not in owners:
            result.append(block)
            continue
        for line in lines_by_block[index]:
            if line not in moved:
                result.append(line.block)
            if line in values:
                result.append(values[line].block)
    return result


def _short_lines(block: Block, index: int, witness: Witness) -> list[_ShortLine]:
    """Return the lines of a text, or none unless all are short and it can be split into them."""
    if block.kind != "text" or block.box is None:
        return []
    words = [word for word in witness.words if block.box.holds(word.box)]
    block_lines = lines.lines_of(words)
    if any(len(lines.text_of(line)) > _MAX_LINE_CHARACTERS for line in block_lines):
        return []
    if len(block_lines) == 1:
        return [_ShortLine(block, block.box, index)]
    short_lines = []
    for line in block_lines:
        box = lines.box_around(line)
        spans = check_text((), [line]).spans
        short_lines.append(_ShortLine(Block("text", spans, box), box, index))
    # Where the model's reading was kept, the witness's lines would say something else.
    is_same = " ".join(line.block.text for line in short_lines) == block.text
    return short_lines if is_same else []


def _values_by_label(
    blocks: Sequence[Block], lines_by_block: list[list[_ShortLine]]
) -> dict[_ShortLine, _ShortLine]:
    """Return the labels that have a value beside them, and another such label above or below."""
    short_lines = sorted(
        (line for short in lines_by_block for line in short), key=lambda line: line.box.left
    )
    values: dict[_ShortLine, _ShortLine] = {}
    for label in short_lines:
        value = next((line for line in short_lines if _is_right_of(label.box, line.box)), None)
        if value is None or not _read_as_pair(label.block.text, value.block.text):
            continue
        between = Box(label.box.right, label.box.y, value.box.left, label.box.y + 1)
        is_blocked = any(
            block.box and between.share_in(block.box) > 0 and block.kind != "picture"
            for index, block in enumerate(blocks)
            if index not in (label.owner, value.owner)
        )
        if not is_blocked and {label, value}.isdisjoint(values.values()):
            values[label] = value
    return {
        label: value
        for label, value in values.items()
        if any(other is not label and _are_stacked(label.box, other.box) for other in values)
    }


def _is_right_of(box: Box, other: Box) -> bool:
    return other.left > box.right and box.y_overlap(other) > 0.5 * min(box.height, other.height)


def _are_stacked(box: Box, other: Box) -> bool:
    return box.x_overlap(other) > 0 and box.y_overlap(other) > -6 * box.height


def _read_as_pair(label: str, value: str) -> bool:
    """Say whether the label ends in a colon, or else has only words where the value has digits."""
    if len(label) > _MAX_LABEL_CHARACTERS or value.endswith(":"):
        return False
    if label.endswith(":"):
        return True
    return squash(label).isalpha() and any(map(str.isdigit, value)) and ": " not in label + value

"""Takes the markers off a page's list items, and nests the items by their indentation."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.page import TICKED, UNTICKED, Block

_BULLETS = "•·●○◦▪■▫‣\u2043∙➢►▶❖"
_BULLET = re.compile(rf"\s*(?:[{_BULLETS}]\s*|[-*o\u2013\u2014]\s+)(?=\S|$)")
_NUMBER = re.compile(r"\s*(\d{1,3}[.)])\s+(?=\S)")
_MIN_INDENT_PIXELS = 14


def with_lists(blocks: Iterable[Block]) -> list[Block]:
    """Return the blocks with each list item's marker and depth set."""
    result = []
    enclosing: list[Box] = []  # These are the last item, and the items that it is nested in.
    for block in blocks:
        text = block.text
        starts_like_item = text.startswith((*_BULLETS, TICKED, UNTICKED)) and len(text) > 2
        starts_like_item = starts_like_item or bool(_NUMBER.match(text))
        if block.kind != "list_item" and not (block.kind == "text" and starts_like_item):
            enclosing = []
            result.append(block)
            continue
        level = max(1, block.level)
        if block.box:
            enclosing = [*_enclosing(enclosing, block.box), block.box]
            level = len(enclosing)
        result.append(replace(_without_marker(block), kind="list_item", level=level))
    return result


def _enclosing(candidates: list[Box], box: Box) -> list[Box]:
    """Return those of the earlier items that a new one is nested in. It may start a new column."""
    if candidates and box.y < candidates[-1].top:
        return []
    return [
        other for other in candidates if other.left + _MIN_INDENT_PIXELS < box.left < other.right
    ]


def _without_marker(block: Block) -> Block:
    if not block.spans or block.spans[0].style == "math":
        return block
    first, *rest = block.spans
    number = _NUMBER.match(first.text)
    match = number or _BULLET.match(first.text)
    if not match:
        return block
    spans = (replace(first, text=first.text[match.end() :]), *rest)
    return replace(block, spans=spans, marker=number[1] if number else "")

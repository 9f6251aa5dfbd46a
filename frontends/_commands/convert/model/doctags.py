"""Parses the DocTags that docling's models write into blocks. It runs in a worker thread.

An element is a tag, four locations in 500ths of the page, and text:

    <text><loc_48><loc_72><loc_93><loc_79>First Name</text>

A table's cells are OTSL tags in rows that `<nl>` ends. `<lcel>`, `<ucel>` and `<xcel>` extend the
cell on their left, above them, or both. A model may leave an element open or write text outside of
any, so a closing tag is never required, and no text is dropped.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, takewhile

from frontends._commands.convert import latex
from frontends._commands.convert.boxes import Box, around
from frontends._commands.convert.model.inline import formula_span, parse_spans
from frontends._commands.convert.page import Block, Cell, Kind, Span

_GRID_SIZE = 500
_KINDS: dict[str, Kind] = {
    "text": "text",
    "paragraph": "text",
    "reference": "text",
    "references": "text",
    "handwritten_text": "text",
    "smiles": "text",
    "inline": "text",
    "key": "text",
    "value": "text",
    "checkbox_selected": "text",
    "checkbox_unselected": "text",
    "title": "title",
    "section_header_level": "heading",
    "list_item": "list_item",
    "caption": "caption",
    "footnote": "footnote",
    "page_header": "page_header",
    "page_footer": "page_footer",
    "code": "code",
    "formula": "formula",
    "otsl": "table",
    "picture": "picture",
    "chart": "picture",
}
_CELL_TAGS = ("fcel", "ecel", "ched", "rhed", "srow", "lcel", "ucel", "xcel")
_LIST_TAGS = ("ordered_list", "unordered_list")
_IGNORED_TAGS = (
    "doctag",
    "page_break",
    "link",
    "key_value_region",
    "document_index",
    "form",
    "group",
)
_NAMES = "|".join([*_KINDS, *_CELL_TAGS, *_LIST_TAGS, *_IGNORED_TAGS, "loc", "nl"])
# Anything else in angle brackets is the page's own text, such as `List<int>`.
_TAG = re.compile(
    rf"<(?P<slash>/?)(?P<name>{_NAMES})(?:_(?P<number>\d{{1,4}}))?>|<_(?P<language>[^<>]+)_>"
)
OPENING = re.compile(r"<(?P<tag>[a-z_\d]+)>" + 4 * r"<loc_(\d{1,3})>")


def located_box(locations: Iterable[int], size: tuple[int, int]) -> Box:
    """Return the box that four locations give, in an image of this size."""
    x1, y1, x2, y2 = (location / _GRID_SIZE for location in locations)
    width, height = size
    return Box(min(x1, x2) * width, min(y1, y2) * height, max(x1, x2) * width, max(y1, y2) * height)


def without_tags(text: str) -> str:
    """Return the text with a space in place of each tag."""
    return _TAG.sub(" ", text)


@dataclass
class _Element:
    """An element that is being read. A table's text goes into its last cell."""

    name: str
    level: int = 0
    language: str = ""
    locations: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    rows: list[list[tuple[str, list[Span]]]] = field(default_factory=lambda: [[]])
    inner_tag: str = ""  # This is the tag of a formula or code within the text.


def parse_doctags(reply: str, size: tuple[int, int]) -> list[Block]:
    """Return the blocks of a reply about an image of this size."""
    parser = _Parser()
    position = 0
    for match in _TAG.finditer(reply):
        parser.add_text(reply[position : match.start()])
        parser.add_tag(match)
        position = match.end()
    parser.add_text(reply[position:])

    blocks: list[Block] = []
    for element in parser.elements:
        block = _block(element, size)
        last = blocks[-1] if blocks else None
        is_caption = block.kind == "caption" and last and last.kind in ("table", "picture")
        if is_caption and last and last.box and block.box and block.box.y < last.box.y:
            blocks.insert(-1, block)  # The model writes a caption last, even one that is on top.
        else:
            blocks.append(block)
    return blocks


class _Parser:
    """Takes a reply's tags and texts in order."""

    def __init__(self) -> None:
        self.elements: list[_Element] = []
        self._open: _Element | None = None
        self._list_depth = 0

    def add_text(self, text: str) -> None:
        element = self._open
        if element is None and text.strip():
            element = self._start("text")
        if element is None or not text or _KINDS[element.name] == "picture":
            return  # What follows a picture's box is its class, or the model's guess at its data.
        spans = element.rows[-1][-1][1] if element.rows[-1] else element.spans
        if element.inner_tag == "formula":
            spans += [Span(" "), formula_span(text), Span(" ")]
        elif element.name in ("code", "formula") or element.inner_tag == "code":
            spans.append(Span(text))
        else:
            spans += parse_spans(text)

    def add_tag(self, match: re.Match[str]) -> None:
        name = match["name"]
        element = self._open
        if name in _LIST_TAGS:
            self._list_depth = max(0, self._list_depth + (-1 if match["slash"] else 1))
            self._open = None
        elif name in _KINDS and match["slash"]:
            self._close(name)
        elif name in _KINDS:
            self._open_tag(name, int(match["number"] or 0))
        elif name in _CELL_TAGS:
            if element is None or element.name not in ("otsl", "chart"):
                element = self._start("otsl")
            element.rows[-1].append((name, []))
        elif element is None:
            return
        elif name == "nl":
            element.rows.append([])
        elif name == "loc":
            element.locations.append(int(match["number"] or 0))
        elif match["language"]:
            element.language = match["language"]

    def _open_tag(self, name: str, number: int) -> None:
        element = self._open
        if element is not None and _KINDS[element.name] not in (
            "table",
            "picture",
            "code",
            "formula",
        ):
            is_group = element.name == "inline" or (
                element.name == "list_item" and not element.spans
            )
            if name in ("formula", "code") or (is_group and name in ("text", "inline")):
                element.inner_tag = name
                return
        self._start(name).level = self._list_depth if name == "list_item" else number

    def _close(self, name: str) -> None:
        element = self._open
        if (
            element is not None
            and element.name != name
            and (element.inner_tag or element.name == "inline")
        ):
            element.inner_tag = "text"
        else:
            self._open = None

    def _start(self, name: str) -> _Element:
        self._open = _Element(name)
        self.elements.append(self._open)
        return self._open


def _block(element: _Element, size: tuple[int, int]) -> Block:
    kind = _KINDS[element.name]
    starts = range(0, len(element.locations) - 3, 4)
    boxes = [located_box(element.locations[start : start + 4], size) for start in starts]
    box = around(boxes) if boxes else None
    if kind == "table":
        return Block(kind, box=box, cells=tuple(_cells(element.rows)))
    text = "".join(span.text for span in element.spans)
    if kind == "formula":
        return Block(kind, (Span(latex.tidied(text)),), box)
    if kind == "code":
        language = "" if element.language == "unknown" else element.language
        return Block(kind, (Span(text.strip("\n")),), box, language=language)
    level = element.level if kind in ("heading", "list_item") else 0
    is_ticked = element.name == "checkbox_selected"
    return Block(kind, tuple(element.spans), box, level=level, is_ticked=is_ticked)


def _cells(rows: list[list[tuple[str, list[Span]]]]) -> list[Cell]:
    tag_at = {
        (row, column): tag
        for row, cells in enumerate(rows)
        for column, (tag, _) in enumerate(cells)
    }

    def extent(places: Iterable[tuple[int, int]], extending_tag: str) -> int:
        return 1 + len(list(takewhile(lambda place: tag_at.get(place) == extending_tag, places)))

    return [
        Cell(
            row,
            column,
            tuple(spans),
            num_rows=extent(((below, column) for below in count(row + 1)), "ucel"),
            num_columns=extent(((row, right) for right in count(column + 1)), "lcel"),
            is_header=tag == "ched",
        )
        for row, cells in enumerate(rows)
        for column, (tag, spans) in enumerate(cells)
        if spans
    ]

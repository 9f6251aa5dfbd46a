"""Repairs the nesting of a model's tags, so that docling-core reads all of the text.

It runs in a worker thread. docling-core silently drops an element that is not closed, text outside
of elements or in a `<picture>`, and the items of a list that follow an inner list. So elements are
closed and opened as needed, and inner lists are flattened. For example,

    <text>One</text>two<list_item>a

becomes

    <text>One</text><text>two</text><unordered_list><list_item>a</list_item></unordered_list>
"""

import re

_LISTS = ("ordered_list", "unordered_list")
_TABLE_CELLS = ("fcel", "ecel", "ched", "rhed", "srow")
_INLINE_ELEMENTS = ("formula", "code")
_NOTES = ("caption", "footnote")
_PROSE_ELEMENTS = (
    "text",
    "title",
    "page_header",
    "page_footer",
    "checkbox_selected",
    "checkbox_unselected",
    *(f"section_header_level_{level}" for level in range(1, 7)),
    *_NOTES,
)
# Every element is a key here. Any other tag, such as a location or a cell, has no closing tag.
_ALLOWED_CHILDREN: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_PROSE_ELEMENTS, _INLINE_ELEMENTS),
    **dict.fromkeys(_LISTS, ("list_item",)),
    **dict.fromkeys(("otsl", "chart", "picture"), _NOTES),
    "list_item": ("inline", "text", *_INLINE_ELEMENTS),
    "inline": ("text", *_INLINE_ELEMENTS),
    "code": ("footnote",),
    "formula": (),
}
_ELEMENTS_WITHOUT_TEXT = (*_LISTS, "picture", "inline")
_TAG_OR_TEXT = re.compile(r"<(?P<slash>/?)(?P<name>[^<>]*)>|[^<]+")


def has_elements(tags: str) -> bool:
    """Return whether the text opens any element or table cell."""
    return any(f"<{name}>" in tags for name in (*_ALLOWED_CHILDREN, *_TABLE_CELLS))


def well_nested(tags: str) -> str:
    """Return the tags with their nesting repaired. Every "<" in them must start a tag."""
    writer = _NestingWriter()
    for match in _TAG_OR_TEXT.finditer(tags):
        name = match["name"]
        if name is None:
            writer.add_text(match[0])
        elif name not in _ALLOWED_CHILDREN:
            writer.add_other_tag(name, match[0])
        elif match["slash"]:
            writer.close_element(name)
        else:
            writer.open_element(name)
    return writer.finish()


class _NestingWriter:
    """Takes a model's tags in order, and writes them so that each element may hold its children."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._open_elements: list[str] = []  # These are open in the output, the outermost first.
        self._model_lists: list[str] = []  # These are open in the input. Items go to the outermost.

    def add_text(self, text: str) -> None:
        takes_text = self._open_elements and self._open_elements[-1] not in _ELEMENTS_WITHOUT_TEXT
        if text.strip() and not takes_text:
            self._start("text")
        self._write_content(text)

    def add_other_tag(self, name: str, tag: str) -> None:
        in_table = "otsl" in self._open_elements or "chart" in self._open_elements
        if name in _TABLE_CELLS and not in_table:
            self._start("otsl")
        self._write_content(tag)

    def open_element(self, name: str) -> None:
        if name in _LISTS:
            self._model_lists.append(name)  # Its first item opens it in the output.
        else:
            self._start(name)

    def close_element(self, name: str) -> None:
        if name in _LISTS and self._model_lists:
            self._model_lists.pop()
            if self._model_lists:  # That was an inner list, so the outermost one goes on.
                return
        while name in self._open_elements:
            self._end_innermost()

    def finish(self) -> str:
        while self._open_elements:
            self._end_innermost()
        return "".join(self._pieces)

    def _start(self, name: str) -> None:
        """Open an element, after closing those that may not hold it."""
        while self._open_elements and name not in _ALLOWED_CHILDREN[self._open_elements[-1]]:
            self._end_innermost()
        if name == "list_item" and not self._open_elements:
            self._start(self._model_lists[0] if self._model_lists else "unordered_list")
        self._open_elements.append(name)
        self._pieces.append(f"<{name}>")

    def _end_innermost(self) -> None:
        name = self._open_elements.pop()
        self._pieces.append(f"</{name}>")

    def _write_content(self, content: str) -> None:
        if "caption" in self._open_elements:
            content = content.replace("\n", " ")
        self._pieces.append(content)

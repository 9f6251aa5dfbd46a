"""Puts a model's tags in the shape that docling-core reads whole.

It drops, without a word, an element that is not closed, text outside of elements or in a picture,
and the items of a list that follow an inner list.
"""

import re
from collections.abc import Iterator

_LISTS = ("ordered_list", "unordered_list")
_CELLS = ("fcel", "ecel", "ched", "rhed", "srow")
_RUNS, _NOTES = ("formula", "code"), ("caption", "footnote")
_PROSE = (
    *("text", "title", "page_header", "page_footer", "checkbox_selected", "checkbox_unselected"),
    *(f"section_header_level_{level}" for level in range(1, 7)),
    *_NOTES,
)
_HOLDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_PROSE, _RUNS),
    **dict.fromkeys(_LISTS, ("list_item",)),
    **dict.fromkeys(("otsl", "chart", "picture"), _NOTES),
    "list_item": ("inline", "text", *_RUNS),
    "inline": ("text", *_RUNS),
    "code": ("footnote",),
    "formula": (),
}
_WORDLESS = (*_LISTS, "picture", "inline")
_PIECE = re.compile(r"<(/?)([^<>]*)>|[^<]+")


def has_elements(tags: str) -> bool:
    return any(f"<{name}>" in tags for name in (*_HOLDS, *_CELLS))


def well_nested(tags: str) -> Iterator[str]:
    """Every "<" must start a tag."""
    opened: list[str] = []
    lists: list[str] = []  # that the model has open. Items go to the outermost

    def start(name: str) -> Iterator[str]:
        while opened and name not in _HOLDS[opened[-1]]:
            yield f"</{opened.pop()}>"
        if name == "list_item" and not opened:
            yield from start(lists[0] if lists else "unordered_list")
        opened.append(name)
        yield f"<{name}>"

    for found in _PIECE.finditer(tags):
        piece, closing, name = found[0], found[1], found[2]
        if name in _LISTS:
            lists[:] = lists[:-1] if closing else [*lists, name]
        if name not in _HOLDS:
            if name in _CELLS and not {"otsl", "chart"} & {*opened}:
                yield from start("otsl")
            elif name is None and piece.strip() and (not opened or opened[-1] in _WORDLESS):
                yield from start("text")
            yield piece.replace("\n", " ") if "caption" in opened else piece
        elif closing:
            while name in opened and not (name in _LISTS and lists):
                yield f"</{opened.pop()}>"
        elif name not in _LISTS:
            yield from start(name)
    yield from (f"</{name}>" for name in reversed(opened))

"""Parses an answer's Markdown into a tree of elements and text. Any thread may use this module.

The tree has no place for raw HTML or for an address to load. HTML stays text, and a link or an
image becomes its label followed by its address, as text.
"""

import re
import time
from collections.abc import Sequence

import msgspec
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from engine import TooLargeError

MAX_CHARACTERS = 1 << 16
_MAX_CPU_SECONDS = 1.0
# A table's short rows are padded, so a small text can ask for very many cells.
_MAX_BLOCK_TOKENS = 60_000
# This is below the parser's own limit, past which it would drop text without a word.
_MAX_DEPTH = 40
_HTML_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)


class Element(msgspec.Struct, frozen=True, omit_defaults=True):
    """An HTML element. `align` is for a table's cell, and `start` for a numbered list."""

    tag: str
    children: list["Element | str"]
    align: str | None = None
    start: int | None = None


class Block(msgspec.Struct, frozen=True):
    """An element at the top of the tree, and the line on which it starts, counted from 0."""

    line: int
    element: Element


def _check_cost(state: StateBlock | StateInline, *_: object) -> bool:
    """Raise if the parse has cost too much. As a rule of the parser, this never matches."""
    if time.thread_time() > state.env["deadline"]:
        raise TooLargeError("the Markdown takes too long to parse")
    if isinstance(state, StateBlock) and len(state.tokens) > _MAX_BLOCK_TOKENS:
        raise TooLargeError("the Markdown has too many elements")
    return False


def _create_parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False})
    # A link's definition would be hidden, and would change blocks that the page has finished with.
    parser.disable("reference")
    # The rules that can end a paragraph or a quote are also tried at each row of a table.
    parser.block.ruler.before("table", "cost", _check_cost, {"alt": ["paragraph", "blockquote"]})
    parser.inline.ruler.before("text", "cost", _check_cost)
    return parser


def parse_blocks(text: str) -> list[Block]:
    """Return the text's blocks, or raise `TooLargeError` if that would cost too much."""
    if len(text) > MAX_CHARACTERS:
        raise TooLargeError(f"the Markdown has more than {MAX_CHARACTERS:,} characters")
    deadline = time.thread_time() + _MAX_CPU_SECONDS
    tokens = _create_parser().parse(text, {"deadline": deadline})
    root = Element("div", [])
    _add_tokens(tokens, [root])
    lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
    blocks = []
    for line, element in zip(lines, root.children, strict=True):
        assert isinstance(element, Element)  # Text is always inside a paragraph or the like.
        blocks.append(Block(line, element))
    return blocks


def _add_tokens(tokens: Sequence[Token], open_elements: list[Element]) -> None:
    """Add the tokens to the tree, inside the last of `open_elements`."""
    link = None  # Links cannot nest.
    for token in tokens:
        parent = open_elements[-1]
        if token.type == "link_open":
            link = token
        elif token.type == "link_close":
            assert link is not None
            if link.markup != "autolink":  # The label of <https://...> is its address.
                parent.children.append(_address(link, "href"))
        elif token.type == "image":
            _add_tokens(token.children or [], open_elements)
            parent.children.append(_address(token, "src"))
        elif token.type == "inline":
            _add_tokens(token.children or [], open_elements)
        elif token.nesting == 1:
            element = _empty_element(token)
            parent.children.append(element)
            open_elements.append(element)
            if len(open_elements) > _MAX_DEPTH:
                raise TooLargeError("the Markdown is nested too deeply")
        elif token.nesting == -1:
            open_elements.pop()
        else:
            parent.children.extend(_leaves(token, parent))


def _address(token: Token, attribute: str) -> Element:
    return Element("small", [f" ({token.attrs[attribute]})"])


def _empty_element(token: Token) -> Element:
    """Return the element that the token opens.

    The paragraphs of a tight list are kept, so that an item keeps its shape as the list grows.
    """
    if "start" in token.attrs:
        return Element(token.tag, [], start=int(token.attrs["start"]))
    if "style" in token.attrs:
        return Element(token.tag, [], align=str(token.attrs["style"]).removeprefix("text-align:"))
    return Element(token.tag, [])


def _leaves(token: Token, parent: Element) -> list[Element | str]:
    """Return the nodes for a token that holds no other tokens."""
    if token.type in ("fence", "code_block"):
        return [Element("pre", [token.content.removesuffix("\n")])]
    if token.type == "code_inline":
        return [Element("code", [token.content])]
    if token.type in ("softbreak", "hardbreak"):
        return ["\n"]
    if token.type == "hr":
        return [Element("hr", [])]
    if not token.content:
        return []
    if parent.tag in ("th", "td"):
        # Markdown has no line break for a cell, so models write HTML's.
        return [_HTML_LINE_BREAK.sub("\n", token.content)]
    return [token.content]

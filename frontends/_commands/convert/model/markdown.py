"""Parses the Markdown of a model that gives no boxes into blocks. It runs in a worker thread."""

import re
from collections.abc import Iterable
from html.parser import HTMLParser

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from frontends._commands.convert import latex
from frontends._commands.convert.model.inline import INLINE_MATH, math_span
from frontends._commands.convert.page import Block, Cell, Span

_PARSER = MarkdownIt("commonmark").enable("table")
_WHOLE_FENCE = re.compile(r"```(?:markdown|md)\s*\n(.*?)(?:\n```)?", re.DOTALL)
_DISPLAY_MATH = re.compile(
    r"^ *(?:\$\$(?P<dollars>[^$]+)\$\$|\\\[(?P<brackets>.{1,4000}?)\\\]) *$", re.M | re.S
)
_CODE_OR_MATH = re.compile(rf"(?s:```.*?```)|`[^`\n]+`|{INLINE_MATH.pattern}")
# Markdown would change the backslashes and asterisks of a formula, so its index stands in for it.
_PLACEHOLDER = re.compile("\ufdd0(\\d+)\ufdd1")
_MAX_SPAN = 200  # A cell covers at most so many rows, and as many columns.


def without_fence(reply: str) -> str:
    """Return the reply without a Markdown code fence around the whole of it."""
    reply = reply.strip()
    fenced = _WHOLE_FENCE.fullmatch(reply)
    return fenced[1] if fenced else reply


def parse_markdown(reply: str) -> list[Block]:
    """Return the reply's blocks. Emphasis is dropped, and so are links, which no image shows."""
    return _Reader().read(without_fence(reply).replace("\ufdd0", ""))


class _Reader:
    """Reads one reply."""

    def __init__(self) -> None:
        self._formulas: list[Span] = []
        self._blocks: list[Block] = []

    def read(self, markdown: str) -> list[Block]:
        markdown = _DISPLAY_MATH.sub(
            lambda match: f"```math\n{match['dollars'] or match['brackets']}\n```", markdown
        )
        markdown = _CODE_OR_MATH.sub(self._set_aside, markdown)
        self._add_children(SyntaxTreeNode(_PARSER.parse(markdown)), depth=0)
        return self._blocks

    def _set_aside(self, match: re.Match[str]) -> str:
        if match[0].startswith("`"):
            return match[0]
        self._formulas.append(math_span(match))
        return f"\ufdd0{len(self._formulas) - 1}\ufdd1"

    def _add_children(self, parent: SyntaxTreeNode, depth: int) -> None:
        for node in parent.children:
            if node.type == "heading":
                level = int(node.tag[1]) - 1
                self._blocks.append(
                    Block("heading" if level else "title", self._spans_in(node), level=level)
                )
            elif node.type == "paragraph":
                self._add_paragraph(node, parent, depth)
            elif node.type in ("fence", "code_block"):
                self._add_code(node)
            elif node.type == "table":
                self._add_table(node)
            elif node.type == "html_block":
                self._add_html(node.content)
            else:
                self._add_children(node, depth + 1 if node.type == "list_item" else depth)

    def _add_paragraph(self, node: SyntaxTreeNode, parent: SyntaxTreeNode, depth: int) -> None:
        spans = self._spans_in(node)
        if parent.type == "list_item" and node.previous_sibling is None:
            if parent.info:  # The number of an item is text on the page.
                spans = (Span(f"{parent.info}{parent.markup} "), *spans)
            self._blocks.append(Block("list_item", spans, level=depth))
        elif spans:
            self._blocks.append(Block("text", spans))
        if any(child.type == "image" for child in node.walk()):
            self._blocks.append(Block("picture"))

    def _add_code(self, node: SyntaxTreeNode) -> None:
        if node.info == "math":
            self._blocks.append(Block("formula", (Span(latex.tidied(node.content)),)))
        else:
            self._blocks.append(
                Block("code", self._spans(node.content.strip("\n")), language=node.info)
            )

    def _add_table(self, table: SyntaxTreeNode) -> None:
        rows = [row for section in table.children for row in section.children]
        cells = [
            Cell(row, column, self._spans_in(node), is_header=node.type == "th")
            for row, row_node in enumerate(rows)
            for column, node in enumerate(row_node.children)
        ]
        self._blocks.append(Block("table", cells=tuple(cells)))

    def _add_html(self, html: str) -> None:
        if html.strip() == "<!-- image -->":
            self._blocks.append(Block("picture"))
            return
        table = _HtmlTable()
        table.feed(html)
        table.close()
        if table.other_text.strip():
            self._blocks.append(Block("text", self._spans(table.other_text)))
        cells = [
            Cell(
                cell.row,
                cell.column,
                self._spans(text),
                cell.num_rows,
                cell.num_columns,
                cell.is_header,
            )
            for cell, text in table.text_by_cell.items()
        ]
        if cells:
            self._blocks.append(Block("table", cells=tuple(cells)))

    def _spans_in(self, parent: SyntaxTreeNode) -> tuple[Span, ...]:
        return self._spans("".join(_texts(parent)))

    def _spans(self, text: str) -> tuple[Span, ...]:
        pieces = _PLACEHOLDER.split(text)
        spans = [
            self._formulas[int(piece)] if index % 2 else Span(piece)
            for index, piece in enumerate(pieces)
        ]
        return tuple(span for span in spans if span.text)


def _texts(parent: SyntaxTreeNode) -> Iterable[str]:
    for node in parent.children:
        if node.type in ("text", "code_inline"):
            yield node.content
        elif node.type in ("softbreak", "hardbreak", "html_inline"):
            yield " "
        elif node.type != "image":
            yield from _texts(node)


class _HtmlTable(HTMLParser):
    """Reads the cells of a table in HTML, as OCR models write one that has merged cells."""

    def __init__(self) -> None:
        super().__init__()
        self.text_by_cell: dict[Cell, str] = {}
        self.other_text = ""
        self._row = -1
        self._column = 0
        self._first_free_rows: dict[int, int] = {}  # A cell above may reach down into a column.
        self._cell: Cell | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._row += 1
            self._column = 0
        elif tag in ("td", "th"):
            self._start_cell(dict(attrs), is_header=tag == "th")
        else:
            self.handle_data(" ")

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th", "table"):
            self._cell = None

    def handle_data(self, data: str) -> None:
        if self._cell is None:
            self.other_text += data
        else:
            self.text_by_cell[self._cell] += data

    def _start_cell(self, attributes: dict[str, str | None], is_header: bool) -> None:
        self._row = max(0, self._row)
        while self._first_free_rows.get(self._column, 0) > self._row:
            self._column += 1
        num_rows, num_columns = (_span(attributes.get(name)) for name in ("rowspan", "colspan"))
        self._cell = Cell(self._row, self._column, (), num_rows, num_columns, is_header)
        self.text_by_cell[self._cell] = ""
        for column in range(self._column, self._column + num_columns):
            self._first_free_rows[column] = self._row + num_rows


def _span(value: str | None) -> int:
    is_number = value is not None and re.fullmatch(r"[1-9]\d{0,3}", value)
    return min(int(value), _MAX_SPAN) if value and is_number else 1

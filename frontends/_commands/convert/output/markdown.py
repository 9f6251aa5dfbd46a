"""Writes a page's blocks as Markdown, in which the page's text can only be text.

A character is escaped only where it could be taken for markup, so that `MAX_SIZE`, `a < b` and
`$5` can be searched for as they are printed.
"""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from frontends._commands.convert.page import TICKED, UNTICKED, Block, ConvertedPage, Span

FAILURE_MARK = re.compile(r"^<!-- foveal: (page \d+ failed: .*) -->", re.MULTILINE)

_OWN_COMMENT = re.compile(r"<!-- (?=foveal:|page \d|blank|image)")
_BLOCK_START = re.compile(
    r"#{1,6}(?= |$)|>|[-+*](?= |$)|(?:-\s*){2,}$|(?:_\s*){3,}$|(?:\*\s*){3,}$|~~~|\[(?=[^\]]*\]:)"
)
_CLOSING_HASHES = re.compile(r"(?<![^ ])#+$")
_NUMBER_AT_START = re.compile(r"\d{1,9}(?=[.)](?: |$))")
_ALWAYS_MARKUP = re.compile(r"\\(?=[!-/:-@\[-`{-~]|$)|`|\](?=\()|~(?=~)")
_EMPHASIS_OPENER = re.compile(r"\*+(?=[^\s*])|(?<![^\W_])(?<!_)_+(?=[^\s_])")
_EMPHASIS_CLOSER = re.compile(r"(?<=\S)(?:\*|_(?![^\W_]))")
_MATH_CLOSER = re.compile(r"(?<=\S)\$(?!\d)")
_HTML_START = re.compile(r"<(?=[A-Za-z/!?])")
_ENTITY_START = re.compile(r"&(?=#?\w+;)")
_TICKS = str.maketrans({TICKED: "[x]", UNTICKED: "[ ]"})


def page_markdown(page: ConvertedPage, is_numbered: bool, image_links: Mapping[int, str]) -> str:
    """Return the page, with a mark if it has failed. `image_links` is by the index of a block."""
    text = f"<!-- page {page.number} -->" if is_numbered else ""
    indents: list[int] = []  # The text of each enclosing list item starts at this column.
    for index, block in enumerate(page.blocks):
        continues_list = block.kind == "list_item" and bool(indents)
        if block.kind == "list_item":
            indents = indents[: block.level - 1]
            prefix = " " * (indents[-1] if indents else 0) + f"{block.marker or '-'} "
            indents.append(len(prefix))
            markdown = prefix + _paragraph(block.spans)
            # An ordered list cannot interrupt a paragraph, unless it starts at 1.
            continues_list = continues_list and not (block.marker and len(indents) > 1)
        else:
            indents = []
            markdown = _block(block, image_links.get(index))
        text += ("\n" if continues_list else "\n\n") + markdown
    if page.failure:
        reason = " ".join(page.failure.split()).replace("-->", "--&gt;").replace("--!>", "--!&gt;")
        text += f"\n\n<!-- foveal: page {page.number} failed: {reason} -->"
    elif not page.blocks and not page.reading.steps:
        text += "\n\n<!-- blank -->"
    return text.lstrip("\n")


def _block(block: Block, image_link: str | None) -> str:
    match block.kind:
        case "title" | "heading":
            level = 1 if block.kind == "title" else min(6, max(1, block.level) + 1)
            return f"{'#' * level} " + _CLOSING_HASHES.sub(r"\\\g<0>", _inline(block.spans))
        case "code":
            longest_run = max(map(len, re.findall("`+", block.text)), default=0)
            fence = "`" * max(3, longest_run + 1)
            language = re.sub(r"[^\w+#-]", "", block.language).lower()
            return f"{fence}{language}\n{_without_marks(block.text)}\n{fence}"
        case "formula":
            return f"$${_latex(block.text)}$$"
        case "table":
            return _table(block)
        case "picture":
            return f"![]({quote(image_link)})" if image_link else "<!-- image -->"
        case "markdown":
            return _without_marks(block.text)
        case _:
            return _paragraph(block.spans)


def _without_marks(text: str) -> str:
    """Return text that cannot be escaped, with a second space in whatever looks like our marks."""
    return _OWN_COMMENT.sub("<!--  ", text)


def _latex(formula: str) -> str:
    """Return LaTeX that means the same, and that a renderer without maths cannot take for HTML."""
    return _HTML_START.sub("< ", formula).replace("](", "] (")


def _table(block: Block) -> str:
    """Return a table whose first row is its header. A merged cell is written once."""
    num_rows = max((cell.row for cell in block.cells), default=0) + 1
    num_columns = max((cell.column + cell.num_columns for cell in block.cells), default=1)
    rows = [[""] * num_columns for _ in range(num_rows)]
    for cell in block.cells:
        rows[cell.row][cell.column] = _inline(cell.spans).replace("|", "\\|")
    rows.insert(1, ["---"] * num_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _paragraph(spans: Sequence[Span]) -> str:
    """Return the text, such that its start opens no heading, list or other block."""
    text = _inline(spans)
    number = _NUMBER_AT_START.match(text)
    if number:
        return f"{number[0]}\\{text[number.end() :]}"
    return f"\\{text}" if _BLOCK_START.match(text) else text


def _inline(spans: Sequence[Span]) -> str:
    whole = "".join(span.text for span in spans)
    has_math = any(span.style == "math" for span in spans)
    escapes_dollars = has_math or (whole.count("$") > 1 and bool(_MATH_CLOSER.search(whole)))
    pieces = []
    position = 0
    for span in spans:
        if span.style == "math":
            text = f"${_latex(span.text)}$"
        else:
            text = _escaped(span.text, whole, position, escapes_dollars)
        if span.style in ("sup", "sub"):
            text = f"<{span.style}>{text}</{span.style}>"
        if span.link and span.text.strip():
            label = re.sub(r"(?<!\\)[\[\]]", r"\\\g<0>", text)
            text = f"[{label}]({quote(span.link, safe=':/?#@!$&*+,;=%~')})"
        pieces.append(text)
        position += len(span.text)
    return " ".join("".join(pieces).split())


def _escaped(text: str, whole: str, offset: int, escapes_dollars: bool) -> str:
    """Escape one span. It starts at `offset` in `whole`, where emphasis might be closed."""
    last_delimiters = {
        match[0]: match.start() - offset for match in _EMPHASIS_CLOSER.finditer(whole)
    }
    positions = {match.start() for match in _ALWAYS_MARKUP.finditer(text)}
    for match in _EMPHASIS_OPENER.finditer(text):
        if last_delimiters.get(match[0][0], -1) >= match.end():
            positions.update(range(*match.span()))
    if escapes_dollars:
        positions.update(match.start() for match in re.finditer(r"\$", text))
    text = "".join(
        f"\\{character}" if index in positions else character
        for index, character in enumerate(text)
    )
    text = _HTML_START.sub("&lt;", _ENTITY_START.sub("&amp;", text))
    return (
        text.translate(_TICKS).replace("](", "] (") if TICKED in text or UNTICKED in text else text
    )

"""A converted page as plain data. Drafts store these structs, so fields must keep their meaning."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from frontends._commands.convert.boxes import Box

Style = Literal["", "sup", "sub", "math"]
Kind = Literal[
    "text",
    "title",
    "heading",
    "list_item",
    "caption",
    "footnote",
    "page_header",
    "page_footer",
    "code",
    "formula",
    "table",
    "picture",
    "markdown",  # This is a reply that was not checked, and is written as it is.
]
TICKED = "☒"
UNTICKED = "☐"


class Span(msgspec.Struct, frozen=True, omit_defaults=True):
    """A stretch of text in one style. The text of the style `math` is LaTeX."""

    text: str
    style: Style = ""
    link: str = ""


class Cell(msgspec.Struct, frozen=True, omit_defaults=True):
    """A table's cell. Rows and columns are counted from 0."""

    row: int
    column: int
    spans: tuple[Span, ...] = ()
    num_rows: int = 1
    num_columns: int = 1
    is_header: bool = False


class Block(msgspec.Struct, frozen=True, omit_defaults=True):
    """A paragraph, a table or another element of a page."""

    kind: Kind
    spans: tuple[Span, ...] = ()
    box: Box | None = None
    cells: tuple[Cell, ...] = ()
    level: int = 0  # This is a heading's rank or a list item's depth, from 1.
    marker: str = ""  # This is the number of an item in an ordered list, such as "3.".
    language: str = ""  # This is the language of code.
    is_ticked: bool = False  # The model saw a ticked box here.

    @property
    def text(self) -> str:
        """Return all of the block's text, without its styles."""
        if self.cells:
            return " ".join(plain_text(cell.spans) for cell in self.cells)
        return plain_text(self.spans)


class Reading(msgspec.Struct, frozen=True, omit_defaults=True):
    """Says how a page was read. The manual explains each field, as `--report` writes them."""

    witness: Literal["none", "layer", "ocr", "layer+ocr"] = "none"
    steps: tuple[str, ...] = ()
    degrees: float = 0.0
    model_agreement: float | None = None
    agreement: float | None = None
    seconds: float = 0.0


class ConvertedPage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Holds one page's blocks in reading order. With a `failure`, they are all that could be read.

    A page with no blocks and no failure is blank.
    """

    number: int
    blocks: tuple[Block, ...] = ()
    failure: str | None = None
    size: tuple[int, int] = (0, 0)  # This is the upright image's, in pixels.
    units_per_pixel: float = 1.0  # The units are points for a PDF, and an image's own pixels.
    reading: Reading = Reading()


def plain_text(spans: Iterable[Span]) -> str:
    """Return the text of the spans, without their styles."""
    return "".join(span.text for span in spans)

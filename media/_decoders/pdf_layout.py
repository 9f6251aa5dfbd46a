"""What a PDF stores about a page's text, as the worker process sends it to its parent.

A rectangle is a left, top, right and bottom. They are fractions of the page as a viewer shows it,
measured from its top left corner.
"""

from typing import Literal

import msgspec

Rectangle = tuple[float, float, float, float]


class PdfWord(msgspec.Struct, frozen=True, array_like=True):
    """A run of the text layer's characters without a space. U+FFFD stands for an unknown one."""

    text: str
    box: Rectangle  # Across the text, it spans one em of the line that the word is set in.
    ink_box: Rectangle
    degrees: int  # The text runs in this direction, clockwise from the usual one.
    font: str
    script: Literal["", "sup", "sub"]
    is_joined: bool  # No space comes before it, as with an exponent.
    is_hidden: bool  # It is not painted, or an image is painted over it, as in a scan with OCR.


class PdfField(msgspec.Struct, frozen=True, array_like=True):
    """A form field. Its value is its text, or whether it is ticked."""

    box: Rectangle
    value: str | bool


class PdfLink(msgspec.Struct, frozen=True, array_like=True):
    """An area that leads to a URI."""

    box: Rectangle
    uri: str


class PdfLayout(msgspec.Struct, frozen=True):
    """A page's words in the order in which they are stored, its form fields and its links."""

    words: list[PdfWord] = []
    fields: list[PdfField] = []
    links: list[PdfLink] = []

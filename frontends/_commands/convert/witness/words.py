"""The words of a page, and all else that is known of it before the model has read it."""

from typing import Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from frontends._commands.convert.boxes import Box

# From this confidence on, OCR is taken to be right where the model reads something else.
SURE_CONFIDENCE = 0.9
UNKNOWN_SYMBOL = "\ufffd"  # This is the text of a symbol that neither the layer nor OCR can name.
# Ink on over this share of a box, which neither a word nor a rule explains, may be text.
_MIN_INK_SHARE = 0.04


class Word(msgspec.Struct, frozen=True, eq=False):
    """A word on the page. Two words are equal only if they are the same object."""

    text: str
    box: Box
    source: Literal["layer", "field", "ocr", "tick"]
    confidence: float = 1.0  # This is that of its least certain character.
    order: int = 0  # This is its place in the order in which the page stores its words.
    script: Literal["", "sup", "sub"] = ""
    is_joined: bool = False  # No space comes before it.
    link: str = ""

    @property
    def is_sure(self) -> bool:
        return self.confidence >= SURE_CONFIDENCE


class Rules(msgspec.Struct, frozen=True):
    """The straight lines on a page, and the edges of its filled areas."""

    horizontal: tuple[Box, ...] = ()
    vertical: tuple[Box, ...] = ()


class Witness(msgspec.Struct, frozen=True):
    """What is on a page, as far as its text layer and OCR can tell."""

    words: list[Word]
    rules: Rules
    # This has one bit for each pixel, which is set if neither a word nor a rule explains its ink.
    unread_ink: NDArray[np.uint8]

    @property
    def name(self) -> Literal["none", "layer", "ocr", "layer+ocr"]:
        """Return where the words come from."""
        sources = {word.source for word in self.words}
        has_layer = bool(sources & {"layer", "field"})
        if "ocr" in sources:
            return "layer+ocr" if has_layer else "ocr"
        return "layer" if has_layer else "none"

    def raised(self, distance: int) -> "Witness":
        """Return the witness of the page after it was moved up by so many pixels."""
        words = [replace(word, box=word.box.lowered(-distance)) for word in self.words]
        horizontal, vertical = (
            tuple(rule.lowered(-distance) for rule in rules)
            for rules in (self.rules.horizontal, self.rules.vertical)
        )
        return Witness(words, Rules(horizontal, vertical), self.unread_ink[distance:])

    def has_unread_ink(self, box: Box | None) -> bool:
        """Say whether the box, or else the page, has ink that may be text which OCR has missed."""
        rows, columns = box.pixels() if box else (slice(None), slice(None))
        ink = np.unpackbits(self.unread_ink[rows], axis=1)[:, columns]
        min_share = _MIN_INK_SHARE if box else _MIN_INK_SHARE / 10
        return bool(ink.size and ink.mean() > min_share)

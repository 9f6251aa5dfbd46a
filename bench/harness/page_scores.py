"""Counts the words and numbers that a conversion of a document has lost or invented.

The count ignores order and the structure of tables, so a good score is necessary but not
sufficient. It shares no code with the checks of `foveal convert`, which it judges.
"""

import html
import re
import unicodedata
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import media

_MAX_WRONG_SHARE = 0.03
_MAX_REPEATED_SHARE = 0.1  # A converter may repeat a merged cell's text in each of its places.
_MARKUP = re.compile(
    r"""
    <!--.*?-->                  # a comment
    | </?[a-z]+(?:\ [^<>]*)?>   # a tag
    | \]\([^()]*\)              # a link's target
    | ^\s*\d+\.\ (?=\D)         # the number of a list's item
    """,
    re.VERBOSE | re.MULTILINE,
)
# These are PDFium's two marks for a hyphen that breaks a word, and Markdown's escapes.
_INVISIBLE = re.compile(r"[\x02\ufffe]\s*|\\(?=[\W_])")
_TOKEN = re.compile(r"\d+(?:[.,/:]\d+)*|[^\W\d_]+")


class Score(NamedTuple):
    """The tokens of a document, those that a conversion lacks, and those that it has in excess."""

    true: Counter[str]
    lost: Counter[str]
    invented: Counter[str]

    @property
    def is_right(self) -> bool:
        """Say whether at most 3% of the tokens are lost, and at most 3% are not in the document."""
        num_foreign = sum(count for token, count in self.invented.items() if token not in self.true)
        max_wrong = max(1, _MAX_WRONG_SHARE * self.true.total())
        max_repeated = max(3, _MAX_REPEATED_SHARE * self.true.total())
        return (
            max(self.lost.total(), num_foreign) <= max_wrong
            and self.invented.total() <= max_repeated
        )


def score(truth: str, conversion: str) -> Score:
    true = _tokens(truth)
    found = _tokens(conversion)
    return Score(true, lost=true - found, invented=found - true)


def count_numbers(tokens: Counter[str]) -> int:
    return sum(count for token, count in tokens.items() if token[0].isdigit())


def true_text(pdf: Path) -> str:
    """Return the `.txt` file beside the PDF whose name starts the PDF's, or else its text layer."""
    for transcript in sorted(pdf.parent.glob("*.txt")):
        if pdf.stem.startswith(transcript.stem):
            return transcript.read_text(encoding="utf-8-sig")
    data = pdf.read_bytes()
    with closing(media.PdfRenderer()) as renderer:
        return "\n".join(renderer.text(data, index) for index in range(len(renderer.probe(data))))


def _tokens(text: str) -> Counter[str]:
    text = unicodedata.normalize("NFKC", html.unescape(_MARKUP.sub(" ", text)))
    return Counter(_TOKEN.findall(_INVISIBLE.sub("", text).lower()))

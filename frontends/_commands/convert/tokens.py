"""The forms in which two readings of a text are compared. Any thread may use them."""

import re
import unicodedata
from collections import Counter

# Chinese and Japanese have no spaces, so each of their characters is a token.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[{UNSPACED}]|\d+|[^\W\d_{UNSPACED}]+")
_LATEX_COMMAND = re.compile(r"\\(?:begin|end) *\{[^{}]*\}|\\[A-Za-z]+")


def tokens(text: str) -> list[str]:
    """Return the text's words and numbers, in lower case."""
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())


def squash(text: str) -> str:
    """Return only the text's letters and digits, in lower case."""
    return "".join(tokens(text))


def without_commands(latex: str) -> str:
    """Return the LaTeX without the names of its commands, which are not printed."""
    return _LATEX_COMMAND.sub(" ", latex)


def agreement(first: str, second: str) -> float:
    """Return the share of the longer text's tokens that the other text has too, in any order."""
    first_counts = Counter(tokens(first))
    second_counts = Counter(tokens(second))
    num_tokens = max(first_counts.total(), second_counts.total())
    return (first_counts & second_counts).total() / num_tokens if num_tokens else 1.0

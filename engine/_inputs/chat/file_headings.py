"""Writes a line above each file of a message, so that a model can tell the files apart.

A document reaches the model as one image for each page, which shows neither its name nor its end.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

_Parts = list[dict[str, Any]]


def with_headings(content: _Parts, names: Iterable[str]) -> _Parts:
    """Return the content with a heading before each image part. A file's name may be empty."""
    numbered = enumerate(names, 1)
    headed: _Parts = []
    for part in content:
        if part["type"] == "image":
            number, name = next(numbered)
            line = f"File {number}: {name}".rstrip()
            gap = "\n" if headed else ""
            headed.append({"type": "text", "text": f"{gap}{line}\n"})
        headed.append(part)
    return headed


def run_together(content: _Parts, documents: Iterable[int]) -> bool:
    """Return whether a document of several pages touches another document.

    `documents` has each media part's count of pages, or 0 if that part is no document.
    """
    counts = iter(documents)
    pages = [0 if part["type"] == "text" else next(counts) for part in content]
    return any(min(pair) > 0 and max(pair) > 1 for pair in pairwise(pages))

"""Tidies the model's LaTeX, and tells whether it is valid. Any thread may use it."""

import re

_SPACE_IN_NUMBER = re.compile(r"(?<=\d) (?=\d)|(?<=\d) (?=\. \d)|(?<=\d \.) (?=\d)")
_ESCAPED_CHARACTER = re.compile(r"\\[^A-Za-z]")
_GROUP_EDGE = re.compile(r"[{}]|\\left(?![A-Za-z])|\\right(?![A-Za-z])|\\begin\b|\\end\b")
_CLOSERS = {"{": "}", "\\left": "\\right", "\\begin": "\\end"}


def tidied(latex: str) -> str:
    """Return the LaTeX on one line, with no spaces between the digits of a number."""
    return _SPACE_IN_NUMBER.sub("", " ".join(latex.split()))


def is_balanced(latex: str) -> bool:
    """Say whether every group is closed, as a renderer demands, and no dollar ends the formula."""
    latex = _ESCAPED_CHARACTER.sub(" ", latex)
    expected = []
    for edge in _GROUP_EDGE.findall(latex):
        if edge in _CLOSERS:
            expected.append(_CLOSERS[edge])
        elif not expected or expected.pop() != edge:
            return False
    return not expected and "$" not in latex and not latex.endswith("\\")

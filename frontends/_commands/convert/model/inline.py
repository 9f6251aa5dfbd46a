"""Splits the model's text into plain stretches, exponents, indices and inline maths."""

import re

from frontends._commands.convert import latex
from frontends._commands.convert.page import Span

# As in Pandoc, no space is just inside the dollars and no digit follows them, so prices are text.
INLINE_MATH = re.compile(
    r"(?<!\\)\$(?P<script>[_^]\{[^{}$\\]*\})\$"
    r"|(?<!\\)\$(?P<dollars>[^\s$](?:[^$\n]{0,500}?[^\s$\\])?)\$(?!\d)"
    r"|\\\((?P<brackets>.{1,500}?)\\\)"
)


def parse_spans(text: str) -> list[Span]:
    """Return the spans of a text whose formulas are in dollars or in `\\(` and `\\)`."""
    spans = []
    position = 0
    for match in INLINE_MATH.finditer(text):
        spans.append(Span(text[position : match.start()]))
        spans.append(math_span(match))
        position = match.end()
    spans.append(Span(text[position:]))
    return [span for span in spans if span.text]


def math_span(match: re.Match[str]) -> Span:
    """Return the span for a match of `INLINE_MATH`. LaTeX that is not valid is plain text."""
    script = match["script"]
    if script:
        return Span(script[2:-1].strip(), "sup" if script[0] == "^" else "sub")
    return formula_span(match["dollars"] or match["brackets"])


def formula_span(formula: str) -> Span:
    formula = latex.tidied(formula)
    return Span(formula, "math" if latex.is_balanced(formula) else "")

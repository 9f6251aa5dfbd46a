"""Turns measurements into figures, checks them against their targets, and formats the table."""

import statistics
from collections.abc import Sequence

import msgspec


class Row(msgspec.Struct, frozen=True):
    """One figure of a benchmark, with its range and its target. `--json` writes these fields."""

    name: str
    value: float  # This is the median of the samples.
    low: float
    high: float
    at_least: float | None
    at_most: float | None
    met: bool  # This is also true for a figure that has no target.


def row(
    name: str,
    values: float | Sequence[float],
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Row:
    """Return the figure for one sample or several, whose median must lie within the bounds."""
    samples = values if isinstance(values, Sequence) else [values]
    median = statistics.median(samples)
    is_high_enough = at_least is None or median >= at_least
    is_low_enough = at_most is None or median <= at_most
    return Row(
        name=name,
        value=median,
        low=min(samples),
        high=max(samples),
        at_least=at_least,
        at_most=at_most,
        met=is_high_enough and is_low_enough,
    )


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Divide round by round, so that a slow minute of the machine affects both sides."""
    pairs = zip(numerators, denominators, strict=True)
    return [numerator / denominator for numerator, denominator in pairs]


def table(rows: Sequence[Row]) -> str:
    """Format the figures as a line of headings, followed by a line for each."""
    name_width = max(len(figure.name) for figure in rows)
    lines = [f"{'':{name_width}}  {'median':>8}  {'range':^17}  target"]
    for figure in rows:
        median = _format_number(figure.value)
        spread = _format_range(figure)
        target = _format_target(figure)
        lines.append(f"{figure.name:{name_width}}  {median:>8}  {spread:^17}  {target}")
    return "\n".join(line.rstrip() for line in lines)


def _format_number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _format_range(figure: Row) -> str:
    if figure.low == figure.high:
        return ""
    return f"{_format_number(figure.low)} - {_format_number(figure.high)}"


def _format_target(figure: Row) -> str:
    words = []
    if figure.at_least is not None:
        words.append(f">= {figure.at_least:g}")
    if figure.at_most is not None:
        words.append(f"<= {figure.at_most:g}")
    if words:
        words.append("met" if figure.met else "MISSED")
    return " ".join(words)

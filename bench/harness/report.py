"""Figures, their targets, and the table."""

import statistics
from collections.abc import Sequence

import msgspec

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Row(msgspec.Struct, frozen=True):
    name: str
    value: float  # the median
    low: float
    high: float
    at_least: float | None
    at_most: float | None
    met: bool


def row(
    name: str,
    values: float | Sequence[float],
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Row:
    samples = values if isinstance(values, Sequence) else [values]
    value = statistics.median(samples)
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    return Row(name, value, min(samples), max(samples), at_least, at_most, met)


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, so that a slow minute of the machine affects both sides."""
    return [a / b for a, b in zip(above, below, strict=True)]


def table(rows: Sequence[Row]) -> str:
    def number(value: float) -> str:
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    width = max(len(each.name) for each in rows)
    lines = [f"{'':{width}}  {'median':>8}  {'range':^17}  target"]
    for each in rows:
        spread = f"{number(each.low)} - {number(each.high)}" if each.low != each.high else ""
        bounds = ((">=", each.at_least), ("<=", each.at_most))
        target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        verdict = "" if not target else " met" if each.met else " MISSED"
        lines.append(
            f"{each.name:{width}}  {number(each.value):>8}  {spread:^17}  {target}{verdict}"
        )
    return "\n".join(line.rstrip() for line in lines)

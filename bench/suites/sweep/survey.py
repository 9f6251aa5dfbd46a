"""Tries every model type in turn, and prints the table of verdicts that docs/models.md shows."""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from bench.checkpoints.any_type.checkpoints import build
from bench.checkpoints.any_type.recipes import RECIPES
from bench.harness.report import Row, row
from bench.suites.sweep.comparison import Verdict, compare, compare_simulated, expected_replies

_VERDICT_ORDER = ("Exact", "Wrong", "Refused", "Not tried")


async def run(options: argparse.Namespace) -> list[Row]:
    """Try `--types`, or else all types, and return how many had each kind of verdict."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts = {}
    model_types = options.types or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as folder:
            verdict = await _try_type(Path(folder), model_type, options.simulate)
        verdicts[model_type] = verdict
        print(model_type, verdict.kind, verdict.reason, file=sys.stderr)
    print(markdown(verdicts), end="\n\n")
    counts = Counter(verdict.kind for verdict in verdicts.values())
    return [
        row("types that are exact", counts["Exact"], at_least=None if options.types else 40),
        row("wrong", counts["Wrong"], at_most=0),
        row("refused at start-up", counts["Refused"]),
        row("not tried", counts["Not tried"]),
    ]


async def _try_type(folder: Path, model_type: str, card: str | None) -> Verdict:
    """Build a checkpoint in `folder`, and compare it on the CPU or on a simulated `card`."""
    if model_type in RECIPES and RECIPES[model_type].missing:
        return Verdict("Not tried", RECIPES[model_type].missing)
    try:
        expected = expected_replies(build(folder, model_type))
    except Exception as error:
        print(f"{model_type}: {error!r}", file=sys.stderr)
        return Verdict("Not tried", "We have no tiny checkpoint that `transformers` runs")
    if card:
        return await compare_simulated(folder, expected, card)
    return await compare(folder, expected)


def markdown(verdicts: dict[str, Verdict]) -> str:
    """Return a table with a row for each verdict and reason, which lists its model types."""
    types_by_verdict = defaultdict(list)
    for model_type, verdict in sorted(verdicts.items()):
        types_by_verdict[verdict].append(f"`{model_type}`")

    def by_kind_then_most_types(verdict: Verdict) -> tuple[int, int]:
        return _VERDICT_ORDER.index(verdict.kind), -len(types_by_verdict[verdict])

    lines = ["| Result | `model_type` |", "|---|---|"]
    for verdict in sorted(types_by_verdict, key=by_kind_then_most_types):
        result = f"**{verdict.kind}.**"
        if verdict.reason:
            result += f" {verdict.reason}"
        lines.append(f"| {result} | {', '.join(types_by_verdict[verdict])} |")
    return "\n".join(lines)

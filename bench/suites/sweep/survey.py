"""Every type in turn, and the table of what became of them."""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from bench.harness.report import Row, row
from bench.suites.sweep.checkpoints import RECIPES, build
from bench.suites.sweep.comparison import Verdict, compare, compare_simulated, expected_replies

_ORDER = ("Exact", "Wrong", "Refused", "Not tried")


async def run(arguments: argparse.Namespace) -> list[Row]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts = {}
    for model_type in arguments.types or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            verdicts[model_type] = await _try(Path(folder), model_type, arguments.simulate)
        print(model_type, *verdicts[model_type], file=sys.stderr)
    print(markdown(verdicts), end="\n\n")
    counts = Counter(verdict.kind for verdict in verdicts.values())
    return [
        row("types that are exact", counts["Exact"], at_least=None if arguments.types else 40),
        row("wrong", counts["Wrong"], at_most=0),
        row("refused at start-up", counts["Refused"]),
        row("not tried", counts["Not tried"]),
    ]


async def _try(folder: Path, model_type: str, card: str | None) -> Verdict:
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
    """A row for each verdict and reason."""
    groups = defaultdict(list)
    for model_type, verdict in sorted(verdicts.items()):
        groups[verdict].append(f"`{model_type}`")
    lines = ["| Result | `model_type` |", "|---|---|"]
    for verdict in sorted(groups, key=lambda each: (_ORDER.index(each.kind), -len(groups[each]))):
        reason = verdict.reason and f" {verdict.reason}"
        lines.append(f"| **{verdict.kind}.**{reason} | {', '.join(groups[verdict])} |")
    return "\n".join(lines)

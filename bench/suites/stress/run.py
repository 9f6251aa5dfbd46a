"""Runs the mixed load, and then the trials of memory and fairness, on a tiny model."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from bench.checkpoints import tiny
from bench.harness.report import Row
from bench.suites.stress import memory_trials, mixed_load


async def run(options: Namespace) -> list[Row]:
    """Return the figures of the mixed load, unless `--requests` is 0, and those of the trials."""
    print("Building a tiny model", file=sys.stderr)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.smolvlm(Path(folder))
        if options.requests > 0:
            rows += await mixed_load.run(model, options.worker, options.requests)
        rows += await memory_trials.run(model, options.worker)
    return rows

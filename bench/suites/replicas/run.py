"""Measures what the parent of two replicas costs, and then stresses the three processes."""

import tempfile
from argparse import Namespace
from pathlib import Path

import torch

from bench.checkpoints import random_model, tiny
from bench.harness.report import Row
from bench.suites.replicas import parent_cost, upheaval


async def run(options: Namespace) -> list[Row]:
    """Return the parent's cost, and the figures of the mixed load unless `--requests` is 0."""
    with tempfile.TemporaryDirectory() as folder:
        model = random_model.describe(Path(folder, "near-empty"), random_model.NEAR_EMPTY)
        random_model.in_transformers(model, torch.bfloat16).save_pretrained(model)
        rows = await parent_cost.run(model, options.rounds)
        if options.requests > 0:
            rows += await upheaval.run(tiny.smolvlm(Path(folder, "tiny")), options.requests)
    return rows

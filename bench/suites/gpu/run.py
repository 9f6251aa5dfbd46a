"""Measures everything that only a GPU can show, in under 8 minutes and with no download.

The models have random weights in the shapes of Qwen3-VL-8B and Qwen3.5-9B. Each part runs in a
process of its own and has a deadline, so one that fails or ends its CUDA context costs only its own
figures.
"""

import asyncio
import os
import tempfile
import time
import traceback
from argparse import Namespace
from functools import partial
from pathlib import Path

import torch

from bench.checkpoints import random_model
from bench.harness.report import Row, row
from bench.harness.server import Server, foveal
from bench.harness.time_limits import Parts
from bench.suites.gpu import gpu_kernels, gpu_layers, gpu_parity, gpu_quantised, gpu_serving

_TOTAL_SECONDS = 450  # All the parts share this, which leaves time to start and to end.
_TILE_RACE_SECONDS = 20


async def run(options: Namespace) -> list[Row]:
    """Run every part in turn, and write the figures, profiles and logs to `--output`."""
    shrunk = options.shrunk
    output = options.output
    if not torch.cuda.is_available():
        if not shrunk:
            raise SystemExit(
                "bench: torch finds no CUDA device; --shrunk tries a tiny model without"
            )
        os.environ["TRITON_INTERPRET"] = "1"
    output.mkdir(parents=True, exist_ok=True)
    (output / "failures.txt").unlink(missing_ok=True)

    parts = Parts(output, _TOTAL_SECONDS, preload=gpu_layers.__name__)
    with tempfile.TemporaryDirectory() as folder:
        shape = random_model.SHRUNK if shrunk else random_model.EIGHT_B
        model = random_model.describe(Path(folder), shape)
        parts.run_isolated("kernels", 90, gpu_kernels.check, shrunk)
        parts.run_isolated("parity", 120, gpu_parity.compare, model, output / "profile.txt", shrunk)
        parts.run_isolated("a long context", 30, gpu_layers.long_context, shrunk)
        await _run_serving(parts, model, output, shrunk)
        _run_layers(parts, shrunk)
        _run_hybrid_parity(parts, Path(folder, "9B"), output, shrunk)
    _run_tile_races(parts, shrunk)
    return parts.rows


async def _run_serving(parts: Parts, model: Path, output: Path, shrunk: bool) -> None:
    """Start a server, send it each workload, and keep its log."""
    command = foveal("bench.checkpoints.random_model")
    with Server(command, {"model": model, "max_num_seqs": 256}) as server:
        try:
            start = time.monotonic()
            server.wait_until_ready(parts.seconds_left(at_most=150))
            parts.add([row("start to ready, s", time.monotonic() - start)])
            for workload in gpu_serving.ServingWorkloads(server.url, shrunk).all():
                try:
                    parts.add(await asyncio.wait_for(workload(), parts.seconds_left(at_most=60)))
                except Exception:
                    parts.fail(workload.__name__, traceback.format_exc())
        except RuntimeError as error:
            parts.fail("server", str(error))
        log = server.log()
        (output / "server.log").write_text(log)
        parts.add([row("warnings in the server's log", log.count(" WARNING "), at_most=0)])


def _run_layers(parts: Parts, shrunk: bool) -> None:
    """Check and time the kernels of single layers, in full precision and quantised."""
    for measure_layer in (gpu_layers.attention, gpu_layers.experts, gpu_layers.delta):
        parts.run_isolated(measure_layer.__name__, 45, measure_layer, shrunk)
    parts.run_isolated("FP8 cache", 20, gpu_quantised.cache, shrunk)
    schemes = list(gpu_quantised.SCHEMES)
    if shrunk:
        schemes = schemes[:1]
    for scheme in schemes:
        parts.run_isolated(scheme, 30, gpu_quantised.matmuls, scheme, shrunk)


def _run_hybrid_parity(parts: Parts, folder: Path, output: Path, shrunk: bool) -> None:
    """Check and time a model with recurrent layers, in the shape of Qwen3.5-9B."""
    if not shrunk:
        # Most of this part's time goes to autotuning, which the next part then finds cached.
        use_fla_core = True
        parts.run_isolated("delta with fla-core", 120, gpu_layers.delta, shrunk, use_fla_core)
    shape = random_model.SHRUNK_NINE_B if shrunk else random_model.NINE_B
    model = random_model.describe(folder, shape)
    compare = partial(gpu_parity.compare, prefix="Qwen3.5-9B: ")
    parts.run_isolated("Qwen3.5-9B", 150, compare, model, output / "profile-9B.txt", shrunk)


def _run_tile_races(parts: Parts, shrunk: bool) -> None:
    """Time attention with each tile shape, as long as the deadline leaves time for a whole part."""
    races = gpu_kernels.RACES[:1] if shrunk else gpu_kernels.RACES
    for race in races:
        if parts.seconds_left(at_most=_TILE_RACE_SECONDS) < _TILE_RACE_SECONDS:
            break
        name = f"attention in tiles of {race}"
        parts.run_isolated(name, _TILE_RACE_SECONDS, gpu_kernels.race, *race, shrunk)

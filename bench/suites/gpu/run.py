"""Everything that only a GPU can show, in under 8 minutes and with no download.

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
from pathlib import Path

import torch

from bench.checkpoints import random_model
from bench.harness.report import Row, row
from bench.harness.server import Server, foveal
from bench.harness.time_limits import Parts
from bench.suites.gpu import gpu_kernels, gpu_layers, gpu_parity, gpu_quantised, gpu_serving

_SECONDS = 450  # for all parts, which leaves time to start and to end


async def run(options: Namespace) -> list[Row]:
    shrunk, output = options.shrunk, options.output
    if not (shrunk or torch.cuda.is_available()):
        raise SystemExit("bench: torch finds no CUDA device; --shrunk tries a tiny model without")
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    output.mkdir(parents=True, exist_ok=True)
    (output / "failures.txt").unlink(missing_ok=True)
    parts = Parts(output, _SECONDS, preload=gpu_layers.__name__)
    with tempfile.TemporaryDirectory() as name:
        shape = random_model.SHRUNK if shrunk else random_model.EIGHT_B
        folder = random_model.describe(Path(name), shape)
        parts.apart("kernels", 90, gpu_kernels.check, shrunk)
        parts.apart("parity", 120, gpu_parity.compare, folder, output / "profile.txt", shrunk)
        parts.apart("a long context", 30, gpu_layers.long_context, shrunk)
        await _serve(parts, folder, output, shrunk)
        for layer in (gpu_layers.attention, gpu_layers.experts, gpu_layers.delta):
            parts.apart(layer.__name__, 45, layer, shrunk)
        parts.apart("FP8 cache", 20, gpu_quantised.cache, shrunk)
        for scheme in list(gpu_quantised.SCHEMES)[: 1 if shrunk else None]:
            parts.apart(scheme, 30, gpu_quantised.products, scheme, shrunk)
        if not shrunk:  # most of its time goes to tuning, which the next part then finds cached
            parts.apart("delta with fla-core", 120, gpu_layers.delta, shrunk, True)
        shape = random_model.SHRUNK_NINE_B if shrunk else random_model.NINE_B
        given = (random_model.describe(Path(name, "9B"), shape), output / "profile-9B.txt", shrunk)
        parts.apart("Qwen3.5-9B", 150, gpu_parity.compare, *given, "Qwen3.5-9B: ")
    for race in gpu_kernels.RACES[: 1 if shrunk else None]:
        if parts.seconds(20) == 20:
            parts.apart(f"attention in tiles of {race}", 20, gpu_kernels.race, *race, shrunk)
    return parts.rows


async def _serve(parts: Parts, folder: Path, output: Path, shrunk: bool) -> None:
    with Server(
        foveal("bench.checkpoints.random_model"), {"model": folder, "max_num_seqs": 256}
    ) as server:
        try:
            start = time.monotonic()
            server.wait_until_ready(parts.seconds(150))
            parts.add([row("start to ready, s", time.monotonic() - start)])
            workloads = gpu_serving.Workloads(server.url, shrunk)
            for workload in workloads.all():
                try:
                    parts.add(await asyncio.wait_for(workload(), parts.seconds(60)))
                except Exception:
                    parts.fail(workload.__name__, traceback.format_exc())
        except RuntimeError as error:
            parts.fail("server", str(error))
        (output / "server.log").write_text(log := server.log())
        parts.add([row("warnings in the server's log", log.count(" WARNING "), at_most=0)])

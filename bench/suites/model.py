"""Measures the model by itself in fp32: a tile, steps at long context, and memory."""

import re
import time
from argparse import Namespace

import torch

from bench.harness import baseline
from bench.harness.client import complete_chat
from bench.harness.in_process import random_prompts, time_decode_step
from bench.harness.inputs import data_uri, draw_image, image_part, user
from bench.harness.models import SMOLVLM
from bench.harness.report import Row, ratios, row
from bench.harness.server import Server, hypercorn
from engine import Engine

# A block of SmolVLM's KV cache has 16 tokens, 30 layers, K and V, and 3 heads of 64 in fp32.
_BLOCK_BYTES = 16 * 30 * 2 * 3 * 64 * 4
_NUM_DECODE_STEPS = 14


async def run(options: Namespace) -> list[Row]:
    """Return the figures of an engine in this process, and then the memory of a server."""
    async with Engine(SMOLVLM, dtype="float32") as engine:
        rows = await _measure_tile(engine, options.rounds)
        rows += await _measure_long_context(engine, options.rounds)
    rows.append(await _measure_memory(options.worker))
    return rows


def _total_encode_seconds(engine: Engine) -> float:
    match = re.search(r'_seconds_sum{stage="encode"} (.*)', engine.metrics())
    return float(match[1]) if match else 0


async def _measure_tile(engine: Engine, rounds: int) -> list[Row]:
    """Compare the time and the embeddings of one tile with those of `transformers`."""
    reference = baseline.TransformersBaseline()
    modules = reference.model.model
    foveal_times = []
    reference_times = []
    errors = []
    for seed in range(rounds + 1):
        image = draw_image(seed)
        seconds_before = _total_encode_seconds(engine)
        encoded = await engine.encode({"type": "image", "image": image, "detail": "low"})
        foveal_times.append(_total_encode_seconds(engine) - seconds_before)

        inputs = reference.processor.image_processor([image], do_image_splitting=False)
        pixels = torch.as_tensor(inputs["pixel_values"][0])
        with torch.inference_mode():
            start = time.monotonic()
            expected = modules.connector(modules.vision_model(pixels).last_hidden_state)[0]
            reference_times.append(time.monotonic() - start)
        errors.append(float((encoded.embeddings - expected).norm() / expected.norm()))

    # The first round only warms up.
    foveal_times = foveal_times[1:]
    reference_times = reference_times[1:]
    return [
        row("tile, s", foveal_times),
        row("tile: speed / transformers", ratios(reference_times, foveal_times), at_least=1.15),
        row("tile: relative error", max(errors), at_most=1e-4),
    ]


async def _measure_long_context(engine: Engine, rounds: int) -> list[Row]:
    """Compare a decode step of 16 requests at a context of 1,200 tokens with one at 200."""
    # The context has its nominal length halfway through the timed steps.
    short_prompts = random_prompts(16, 200 - _NUM_DECODE_STEPS // 2)
    long_prompts = random_prompts(16, 1200 - _NUM_DECODE_STEPS // 2)
    short_ms = []
    long_ms = []
    for _ in range(rounds):
        short_ms.append(await time_decode_step(engine, short_prompts, _NUM_DECODE_STEPS) * 1000)
        long_ms.append(await time_decode_step(engine, long_prompts, _NUM_DECODE_STEPS) * 1000)
    return [
        row("step of 16 streams at context 200, ms", short_ms),
        row("at context 1,200 / that", ratios(long_ms, short_ms), at_most=3),
    ]


async def _measure_memory(worker: str) -> Row:
    """Measure a server's resident memory after three images, without what its caches hold."""
    with Server(hypercorn(worker), {"model": SMOLVLM, "dtype": "float32"}) as server:
        server.wait_until_ready()
        for seed, detail in enumerate(("low", "high", "low")):
            image = image_part(data_uri(draw_image(seed)), detail)
            await complete_chat(server.url, user(image, "What?"))
        metrics = server.metrics()
        cache_bytes = metrics["kv_blocks_cached"] * _BLOCK_BYTES
        cache_bytes += metrics["media_cache_bytes"] + metrics["encoder_cache_bytes"]
        resident_bytes = server.worker().memory_info().rss
    gib = (resident_bytes - cache_bytes) / 2**30
    return row("resident memory less caches, GiB", gib, at_most=1.5)

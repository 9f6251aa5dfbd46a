"""The model by itself: a tile, steps at long context, int8's agreement, and memory."""

import asyncio
import random
import re
import time
from argparse import Namespace

import torch

from bench.harness import baseline
from bench.harness.client import answer
from bench.harness.inputs import data_uri, image_part, picture, user
from bench.harness.report import MODEL, Row, ratios, row
from bench.harness.server import Server, hypercorn
from engine import Engine, RawPrompt, SamplingParams

_BLOCK_BYTES = 16 * 30 * 2 * 3 * 64 * 4  # of this model's KV cache
TOPICS = (
    *("how a bicycle works", "why the sky is blue", "how to bake bread", "what a compiler does"),
    *("the history of Rome", "how vaccines work", "the rules of chess", "what inflation is"),
    *("how bees make honey", "how to plan a trip", "what a black hole is", "how to sort a list"),
    *("why leaves fall", "how a camera works", "what jazz is", "how rivers shape the land"),
)


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


async def run(options: Namespace) -> list[Row]:
    async with Engine(MODEL) as engine:
        rows = await _tile(engine, options.rounds) + await _contexts(engine, options.rounds)
        rows += await _agreement(engine)
    return [*rows, await _memory(options)]


def _encode_seconds(engine: Engine) -> float:
    found = re.search(r'_seconds_sum{stage="encode"} (.*)', engine.metrics())
    return float(found[1]) if found else 0


async def _tile(engine: Engine, rounds: int) -> list[Row]:
    plain, ours, theirs, errors = baseline.Generate(), [], [], []
    for seed in range(rounds + 1):
        image, before = picture(seed), _encode_seconds(engine)
        encoded = await engine.encode({"type": "image", "image": image, "detail": "low"})
        ours.append(_encode_seconds(engine) - before)
        inputs = plain.processor.image_processor([image], do_image_splitting=False)
        pixels, model = torch.as_tensor(inputs["pixel_values"][0]), plain.model.model
        with torch.inference_mode():
            start = time.monotonic()
            expected = model.connector(model.vision_model(pixels).last_hidden_state)[0]
            theirs.append(time.monotonic() - start)
        errors.append(float((encoded.embeddings - expected).norm() / expected.norm()))
    floor = baseline.tile_operations(plain.model) / baseline.gemm_rate()
    return [
        row("tile, s", ours[1:]),
        row("tile: share of the arithmetic floor", [floor / each for each in ours[1:]]),
        row("tile: speed / transformers", ratios(theirs[1:], ours[1:]), at_least=1.15),
        row("tile: relative error", max(errors), at_most=1e-4),
    ]


async def step_seconds(engine: Engine, prompts: list[RawPrompt], steps: int) -> float:
    """Of a decode step: the prompts are cached first, and a run of one token is taken off."""
    times = []
    for tokens in (1, 1, 1 + steps):
        start = time.monotonic()
        await asyncio.gather(*(engine.generate(prompt, greedy(tokens)) for prompt in prompts))
        times.append(time.monotonic() - start)
    return (times[2] - times[1]) / steps


def random_prompts(count: int, length: int) -> list[RawPrompt]:
    return [RawPrompt(random.choices(range(50, 250), k=length)) for _ in range(count)]


async def _contexts(engine: Engine, rounds: int) -> list[Row]:
    prompts = {length: random_prompts(16, length - 7) for length in (200, 1200)}
    times: dict[int, list[float]] = {length: [] for length in prompts}
    for _ in range(rounds):
        for length, each in prompts.items():
            times[length].append(await step_seconds(engine, each, 14) * 1000)
    return [
        row("step of 16 streams at context 200, ms", times[200]),
        row("at context 1,200 / that", ratios(times[1200], times[200]), at_most=3),
    ]


async def _agreement(engine: Engine) -> list[Row]:
    """int8's next token at each place of fp32's own replies."""
    chats = [user(f"Explain {topic}.") for topic in TOPICS]
    prompts = [(await engine.tokenize(chat)).token_ids for chat in chats]
    replies = await asyncio.gather(*(engine.generate(chat, greedy(96)) for chat in chats))
    same: list[bool] = []
    async with Engine(MODEL, quantization="int8") as narrow:
        for prompt, reply in zip(prompts, replies, strict=True):
            for at, token in enumerate(reply.token_ids):
                guess = await narrow.generate(RawPrompt(prompt + reply.token_ids[:at]), greedy(1))
                same.append(guess.token_ids == [token])
    return [row("int8: top-1 agreement with fp32", sum(same) / len(same), at_least=0.97)]


async def _memory(options: Namespace) -> Row:
    with Server(hypercorn(options.worker), {"model": MODEL}) as server:
        server.wait_until_ready()
        for seed, detail in enumerate(("low", "high", "low")):
            await answer(server.url, user(image_part(data_uri(picture(seed)), detail), "What?"))
        counts = server.metrics()
        cached = counts["kv_blocks_cached"] * _BLOCK_BYTES
        cached += counts["media_cache_bytes"] + counts["encoder_cache_bytes"]
        memory = (server.worker().memory_info().rss - cached) / 2**30
    return row("resident memory less caches, GiB", memory, at_most=1.5)

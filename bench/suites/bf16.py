"""Compares `dtype=bfloat16` on a CPU with fp32: first tokens, gaps in a stream, and agreement."""

from argparse import Namespace
from collections import defaultdict
from itertools import cycle
from random import Random
from typing import Any

import transformers

from bench.harness.client import complete_chat
from bench.harness.in_process import greedy
from bench.harness.inputs import data_uri, draw_image, image_part, user
from bench.harness.models import SMOLVLM
from bench.harness.report import Row, ratios, row
from bench.harness.server import Server, hypercorn
from bench.harness.workloads import (
    BURST_RATE,
    LONGEST_GAP,
    WorkloadResult,
    burst,
    fresh_seeds,
    image_chats,
    interference,
)
from engine import Engine, RawPrompt

_QUESTIONS = (
    "Describe this picture in detail.",
    "What could this picture be used for?",
    "Write a story about this picture.",
    "Which shapes and colours are there, and where?",
)
_NUM_IMAGES = 24
_NUM_REPLY_TOKENS = 64


async def run(options: Namespace) -> list[Row]:
    """Return the figures, or exit if this processor cannot compute in bf16."""
    async with Engine(SMOLVLM, device="cpu", dtype="bfloat16") as bf16_engine:
        if not bf16_engine.info or bf16_engine.info.dtype != "bfloat16":
            raise SystemExit("This processor has neither AVX512-BF16 nor AMX.")
        async with Engine(SMOLVLM, device="cpu") as fp32_engine:
            agreement = await _measure_agreement(fp32_engine, bf16_engine)
    rows = await _compare_speeds(options)
    return [*rows, row("top-1 agreement with fp32", agreement, at_least=0.97)]


async def _measure_agreement(fp32_engine: Engine, bf16_engine: Engine) -> float:
    """Return the share of positions in fp32's own replies at which bf16 has the same token."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    num_mismatches = 0
    for seed, question in zip(range(_NUM_IMAGES), cycle(_QUESTIONS)):
        images = [image_part(data_uri(draw_image(seed)))]
        chat = user({"type": "image"}, question)
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        prompt = processor.tokenizer.encode(text, add_special_tokens=False)
        expected = await fp32_engine.generate(RawPrompt(prompt, images), greedy(_NUM_REPLY_TOKENS))
        num_mismatches += await _count_mismatches(bf16_engine, prompt, images, expected.token_ids)
    return 1 - num_mismatches / (_NUM_IMAGES * _NUM_REPLY_TOKENS)


async def _count_mismatches(
    engine: Engine, prompt: list[int], images: list[dict[str, Any]], expected: list[int]
) -> int:
    """Count the tokens that differ from `expected`, going on from the expected token after each."""
    num_mismatches = 0
    while expected:
        reply = await engine.generate(RawPrompt(prompt, images), greedy(len(expected)))
        mismatches = [
            index for index, token_id in enumerate(reply.token_ids) if token_id != expected[index]
        ]
        if not mismatches:
            break
        num_mismatches += 1
        num_checked = mismatches[0] + 1
        prompt = prompt + expected[:num_checked]
        expected = expected[num_checked:]
    return num_mismatches


async def _first_tokens(url: str, seed: int) -> WorkloadResult:
    """Measure the time to first token of a new image, and of a prompt of 1,000 words."""
    words = " ".join(Random(seed).choices(("sun", "rain", "wind", "snow", "fog"), k=1000))
    [image_chat] = image_chats(seed + 10_000, 1)
    image_reply = await complete_chat(url, image_chat)
    text_reply = await complete_chat(url, user(words))
    figures = {"image": image_reply.ttft, "text": text_reply.ttft}
    return WorkloadResult(figures, [image_reply, text_reply])


async def _compare_speeds(options: Namespace) -> list[Row]:
    fp32: dict[str, list[float]] = defaultdict(list)
    bf16: dict[str, list[float]] = defaultdict(list)
    seeds = fresh_seeds()
    command = hypercorn(options.worker)
    with (
        Server(command, {"model": SMOLVLM, "dtype": "float32"}) as fp32_server,
        Server(command, {"model": SMOLVLM, "dtype": "bfloat16"}) as bf16_server,
    ):
        for server in (fp32_server, bf16_server):
            server.wait_until_ready()
            await _first_tokens(server.url, 0)  # This only warms up.
        for workload in (_first_tokens, burst, interference) * options.rounds:
            seed = next(seeds)
            for server, samples in ((fp32_server, fp32), (bf16_server, bf16)):
                result = await workload(server.url, seed)
                for name, value in result.figures.items():
                    samples[name].append(value)
                server.wait_until_idle()
    return [
        row("new image: first token, s", bf16["image"]),
        row("new image: speed / fp32", ratios(fp32["image"], bf16["image"]), at_least=1.3),
        row("prompt of 1,000 words: speed / fp32", ratios(fp32["text"], bf16["text"])),
        row("burst of 8 images: speed / fp32", ratios(bf16[BURST_RATE], fp32[BURST_RATE])),
        row(f"stream's {LONGEST_GAP}", bf16[LONGEST_GAP]),
        row("that gap / fp32's", ratios(bf16[LONGEST_GAP], fp32[LONGEST_GAP])),
    ]

"""Tokens a second through HTTP, alone and at 16 streams, beside plain fp32 `generate`."""

import asyncio
import time
from typing import Any

import torch
import transformers

from bench.client import answer
from bench.inputs import data_uri, image_part, picture, user
from bench.report import MODEL, Row, ratios, row
from bench.server import Server, hypercorn

TOKENS = 64
_BLOCK_BYTES = 16 * 30 * 2 * 3 * 64 * 4  # of this model's KV cache


class Generate:
    """`transformers`, with the requests of a round in one padded batch."""

    def __init__(self) -> None:
        self._processor: Any = transformers.AutoProcessor.from_pretrained(MODEL)
        self._processor.tokenizer.padding_side = "left"
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            MODEL, dtype=torch.float32
        )

    def __call__(self, chats: list[Any]) -> int:
        """Returns the number of prompt tokens."""
        texts = self._processor.apply_chat_template(chats, add_generation_prompt=True)
        inputs = self._processor(text=texts, padding=True, return_tensors="pt")
        self._model.generate(
            **inputs, do_sample=False, use_cache=True, min_new_tokens=TOKENS, max_new_tokens=TOKENS
        )
        return int(inputs["attention_mask"].sum())


async def run(rounds: int, worker: str) -> list[Row]:
    rows = []
    with Server(hypercorn(worker), {"model": MODEL}) as server:
        generate = Generate()
        server.wait_until_ready()
        for name, streams, target in (("solo", 1, 4.5), ("batch", 16, 2.5)):
            ours, theirs = [], []
            for turn in range(rounds + 1):
                # The numbers come first, so that no block of a prompt is found in a cache.
                chats = [
                    user(f"{turn}.{n}: write a long story about a fox.") for n in range(streams)
                ]
                start = time.monotonic()
                replies = await asyncio.gather(*(answer(server.url, c, TOKENS) for c in chats))
                middle = time.monotonic()
                if generate(chats) != sum(reply.usage["prompt_tokens"] for reply in replies):
                    raise RuntimeError("the prompts' token counts differ")
                if turn:  # the first is a warm-up
                    ours.append(streams * TOKENS / (middle - start))
                    theirs.append(streams * TOKENS / (time.monotonic() - middle))
            rows += [
                row(f"{name}: Foveal, tokens/s", ours),
                row(f"{name}: generate, tokens/s", theirs),
                row(f"{name}: ratio", ratios(ours, theirs), at_least=target),
            ]
        for seed, detail in enumerate(("low", "high", "low")):
            await answer(server.url, user(image_part(data_uri(picture(seed)), detail), "What?"))
        counts = server.metrics()
        cached = counts["kv_blocks_cached"] * _BLOCK_BYTES
        cached += counts["media_cache_bytes"] + counts["encoder_cache_bytes"]
        resident = server.worker().memory_info().rss
        rows.append(
            row("resident memory less caches, GiB", (resident - cached) / 2**30, at_most=1.5)
        )
    return rows

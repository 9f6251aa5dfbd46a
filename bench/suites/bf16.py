"""`dtype=bfloat16` on a CPU beside fp32: first tokens, streams beside images, and agreement."""

from argparse import Namespace
from collections import defaultdict
from contextlib import ExitStack
from itertools import cycle
from random import Random

import transformers

from bench.harness.client import answer
from bench.harness.inputs import data_uri, image_part, picture, user
from bench.harness.report import MODEL, Row, ratios, row
from bench.harness.server import Server, hypercorn
from bench.harness.workloads import Result, burst, fresh_seeds, interference, questions
from bench.suites.model import greedy
from engine import Engine, RawPrompt

_QUESTIONS = (
    *("Describe this picture in detail.", "What could this picture be used for?"),
    *("Write a story about this picture.", "Which shapes and colours are there, and where?"),
)
_PICTURES, _REPLY_TOKENS = 24, 64


async def run(options: Namespace) -> list[Row]:
    async with Engine(MODEL, device="cpu", dtype="bfloat16") as narrow:
        if not narrow.info or narrow.info.dtype != "bfloat16":
            raise SystemExit("This processor has neither AVX512-BF16 nor AMX.")
        async with Engine(MODEL, device="cpu") as wide:
            agreement = await _agreement(wide, narrow)
    return [*await _speeds(options), row("top-1 agreement with fp32", agreement, at_least=0.97)]


async def _agreement(wide: Engine, narrow: Engine) -> float:
    """At each place of fp32's own replies. Where bf16 differs, it goes on from fp32's token."""
    processor, misses = transformers.AutoProcessor.from_pretrained(MODEL), 0
    for seed, question in zip(range(_PICTURES), cycle(_QUESTIONS)):
        media = [image_part(data_uri(picture(seed)))]
        chat = user({"type": "image"}, question)
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        prompt = processor.tokenizer.encode(text, add_special_tokens=False)
        left = (await wide.generate(RawPrompt(prompt, media), greedy(_REPLY_TOKENS))).token_ids
        while left:
            reply = await narrow.generate(RawPrompt(prompt, media), greedy(len(left)))
            wrong = [at for at, token in enumerate(reply.token_ids) if token != left[at]]
            if not wrong:
                break
            misses, prompt, left = misses + 1, prompt + left[: wrong[0] + 1], left[wrong[0] + 1 :]
    return 1 - misses / (_PICTURES * _REPLY_TOKENS)


async def _first_tokens(url: str, seed: int) -> Result:
    words = " ".join(Random(seed).choices(("sun", "rain", "wind", "snow", "fog"), k=1000))
    replies = [await answer(url, chat) for chat in (*questions(seed + 10_000, 1), user(words))]
    return {"image": replies[0].first_token, "text": replies[1].first_token}, replies


async def _speeds(options: Namespace) -> list[Row]:
    seen: dict[tuple[str, str], list[float]] = defaultdict(list)
    seeds, command = fresh_seeds(), hypercorn(options.worker)
    with ExitStack() as stack:
        servers = {
            dtype: stack.enter_context(Server(command, {"model": MODEL, "dtype": dtype}))
            for dtype in ("float32", "bfloat16")
        }
        for server in servers.values():
            await _first_tokens(server.wait_until_ready().url, 0)
        for workload in (_first_tokens, burst, interference) * options.rounds:
            seed = next(seeds)
            for dtype, server in servers.items():
                for name, figure in (await workload(server.url, seed))[0].items():
                    seen[dtype, name].append(figure)
                server.wait_until_idle()

    def over(name: str, above: str = "float32", below: str = "bfloat16") -> list[float]:
        return ratios(seen[above, name], seen[below, name])

    gap, rate = "longest gap beside 4 images, s", "burst, requests/s"
    return [
        row("new image: first token, s", seen["bfloat16", "image"]),
        row("new image: speed / fp32", over("image"), at_least=1.3),
        row("prompt of 1,000 words: speed / fp32", over("text")),
        row("burst of 8 images: speed / fp32", over(rate, "bfloat16", "float32")),
        row(f"stream's {gap}", seen["bfloat16", gap]),
        row("that gap / fp32's", over(gap, "bfloat16", "float32")),
    ]

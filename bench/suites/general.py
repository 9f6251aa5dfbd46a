"""SmolVLM forced through the general family, beside its own file and `generate`."""

import asyncio
import time
from argparse import Namespace
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial

from bench.harness import baseline
from bench.harness.report import MODEL, Row, ratios, row
from bench.harness.workloads import TEXT_TOKENS, fresh_seeds, stories
from bench.suites.model import greedy
from engine import Engine


async def run(options: Namespace) -> list[Row]:
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    generate, seeds = baseline.Generate(), fresh_seeds()
    async with AsyncExitStack() as stack:
        engines = {
            impl: await stack.enter_async_context(Engine(MODEL, model_impl=impl))
            for impl in ("auto", "general", "transformers")
        }
        for count in (1, 16) * (options.rounds + 1):
            chats = stories(next(seeds), count)
            for impl, engine in engines.items():
                start = time.monotonic()
                await asyncio.gather(*(engine.generate(c, greedy(TEXT_TOKENS)) for c in chats))
                times[impl, count].append(time.monotonic() - start)
            if count > 1:
                times["generate", 16].append(
                    baseline.seconds(partial(generate, chats, TEXT_TOKENS))
                )

    def speed(name: str, over: str, count: int, least: float | None) -> Row:
        shares = ratios(times[over, count][1:], times[name, count][1:])  # the first round warms up
        return row(f"{count} at once: {name} / {over}", shares, at_least=least)

    return [
        speed("general", "auto", 1, 0.9),
        speed("general", "auto", 16, 0.9),
        speed("transformers", "auto", 1, None),
        speed("transformers", "generate", 16, 1.5),
    ]

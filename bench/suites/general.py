"""Compares SmolVLM, forced through the general family, with its own family and with `generate`."""

from argparse import Namespace
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial

from bench.harness.baseline import TransformersBaseline, time_call
from bench.harness.in_process import time_batch
from bench.harness.models import SMOLVLM
from bench.harness.report import Row, ratios, row
from bench.harness.workloads import NUM_STORY_TOKENS, fresh_seeds, story_chats
from engine import Engine


async def run(options: Namespace) -> list[Row]:
    """Return the relative speed of each `model_impl`, for one request and for 16."""
    # This holds the seconds of each round, by implementation and batch size.
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    reference = TransformersBaseline()
    seeds = fresh_seeds()
    async with AsyncExitStack() as stack:
        engines = {}
        for impl in ("auto", "general", "transformers"):
            engines[impl] = await stack.enter_async_context(Engine(SMOLVLM, model_impl=impl))
        for batch_size in (1, 16) * (options.rounds + 1):
            chats = story_chats(next(seeds), batch_size)
            for impl, engine in engines.items():
                times[impl, batch_size].append(await time_batch(engine, chats, NUM_STORY_TOKENS))
            if batch_size > 1:
                seconds = time_call(partial(reference.generate, chats, NUM_STORY_TOKENS))
                times["generate", batch_size].append(seconds)

    def speed_row(impl: str, against: str, batch_size: int, at_least: float | None = None) -> Row:
        # The first round only warms up.
        speeds = ratios(times[against, batch_size][1:], times[impl, batch_size][1:])
        return row(f"{batch_size} at once: {impl} / {against}", speeds, at_least=at_least)

    return [
        speed_row("general", against="auto", batch_size=1, at_least=0.9),
        speed_row("general", against="auto", batch_size=16, at_least=0.9),
        speed_row("transformers", against="auto", batch_size=1),
        speed_row("transformers", against="generate", batch_size=16, at_least=1.5),
    ]

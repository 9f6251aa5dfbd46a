"""Times an `Engine` in the benchmark's own process, with no server in between."""

import asyncio
import random
import time
from collections.abc import Iterable
from typing import Any

from engine import Engine, RawPrompt, SamplingParams


def greedy(num_tokens: int) -> SamplingParams:
    """Return the parameters for a greedy reply of exactly `num_tokens` tokens."""
    return SamplingParams(max_tokens=num_tokens, temperature=0, ignore_eos=True)


def random_prompts(num_prompts: int, num_tokens: int) -> list[RawPrompt]:
    """Return prompts of random token ids, which even a tiny vocabulary has."""
    return [RawPrompt(random.choices(range(50, 250), k=num_tokens)) for _ in range(num_prompts)]


async def time_batch(engine: Engine, prompts: Iterable[Any], num_tokens: int) -> float:
    """Return the seconds that it takes to answer all the prompts at once, greedily."""
    start = time.monotonic()
    await asyncio.gather(*(engine.generate(prompt, greedy(num_tokens)) for prompt in prompts))
    return time.monotonic() - start


async def time_decode_step(engine: Engine, prompts: list[RawPrompt], num_steps: int) -> float:
    """Return the mean seconds of a decode step for the prompts as one batch.

    The first run only fills the prefix cache. The second generates one token, and its time is
    subtracted from that of the third, which leaves the decode steps alone.
    """
    await time_batch(engine, prompts, 1)
    seconds_without_decode = await time_batch(engine, prompts, 1)
    seconds_with_decode = await time_batch(engine, prompts, 1 + num_steps)
    return (seconds_with_decode - seconds_without_decode) / num_steps

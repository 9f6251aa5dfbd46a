"""Times the shapes of Qwen3.5, Gemma 4 and a mixture of experts, through HTTP and `Engine`."""

import asyncio
import random
import string
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.checkpoints import full_size
from bench.harness.client import complete_chat
from bench.harness.in_process import greedy
from bench.harness.inputs import Chat, data_uri, draw_image, image_part, user
from bench.harness.report import Row, ratios, row
from bench.harness.server import Server, hypercorn
from engine import Engine

# Each builder is listed with whether its model takes images.
_MODELS = {
    full_size.qwen3_5_2b: True,
    full_size.gemma4_e2b: True,
    full_size.qwen3_moe_4_layers: False,
}
_NUM_REPLY_TOKENS = 32
_NUM_PROMPT_TOKENS = 1000

_Ask = Callable[[Chat, int], Awaitable[object]]


class _Case(NamedTuple):
    """Chats that are sent at once. The figure is `amount` a second, or with None, the seconds."""

    name: str
    chats: list[Chat]
    num_reply_tokens: int
    amount: int | None


def _letters(count: int) -> Chat:
    """Return a new chat of that many letters, each of which is a token for these models."""
    return user("".join(random.choices(string.ascii_letters, k=count)))


def _new_cases(takes_images: bool) -> Iterator[_Case]:
    yield _Case("one stream, tokens/s", [_letters(4)], _NUM_REPLY_TOKENS, _NUM_REPLY_TOKENS)
    chats = [_letters(4) for _ in range(8)]
    yield _Case("8 streams, tokens/s", chats, _NUM_REPLY_TOKENS, 8 * _NUM_REPLY_TOKENS)
    yield _Case("prompt, tokens/s", [_letters(_NUM_PROMPT_TOKENS)], 1, _NUM_PROMPT_TOKENS)
    if takes_images:
        image = image_part(data_uri(draw_image(random.getrandbits(32))), "auto")
        yield _Case("new 1024x768 image: first token, s", [user(image, "What?")], 1, None)


async def run(options: Namespace) -> list[Row]:
    """Return each shape's figures through HTTP, and their ratios to those in process."""
    rows = []
    with full_size.checkpoint_store(options.checkpoints) as stored:
        for build, takes_images in _MODELS.items():
            over_http, in_process = await _measure(stored(build), takes_images, options)
            for figure, samples in over_http.items():
                label = f"{build.__name__}: {figure}"
                rows.append(row(label, samples))
                rows.append(row(f"{label}: HTTP / Engine", ratios(samples, in_process[figure])))
    return rows


async def _measure(
    model: Path, takes_images: bool, options: Namespace
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Measure a server and then an engine, as two copies of a model may not fit in memory."""
    with Server(hypercorn(options.worker), {"model": model}) as server:
        ask_server = partial(complete_chat, server.wait_until_ready().url)
        over_http = await _time_cases(ask_server, takes_images, options.rounds)
    async with Engine(model) as engine:

        async def ask_engine(chat: Chat, num_tokens: int) -> object:
            return await engine.generate(chat, greedy(num_tokens))

        return over_http, await _time_cases(ask_engine, takes_images, options.rounds)


async def _time_cases(ask: _Ask, takes_images: bool, rounds: int) -> dict[str, list[float]]:
    figures = defaultdict(list)
    await ask(_letters(100), 4)  # This only warms up.
    for _ in range(rounds):
        for case in _new_cases(takes_images):
            start = time.monotonic()
            await asyncio.gather(*(ask(chat, case.num_reply_tokens) for chat in case.chats))
            seconds = time.monotonic() - start
            figures[case.name].append(case.amount / seconds if case.amount else seconds)
    return figures

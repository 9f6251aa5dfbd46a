"""What each server is asked. A workload takes a URL and a seed, and gives figures and replies."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

from bench.harness.client import Reply, answer, chat, drop
from bench.harness.inputs import data_uri, image_part, photo, picture, user

TEXT_TOKENS, BURST_TOKENS = 64, 32
Result = tuple[dict[str, float], list[Reply]]


def fresh_seeds() -> Iterator[int]:
    """None comes twice, or caches would answer. They are shuffled, as a peer may remember an
    earlier run, and of four digits, so that prompts keep their length."""
    return iter(random.sample(range(1000, 10_000), 9000))


def stories(seed: int, count: int) -> list[Any]:
    """The numbers come first, so that no block of a prompt is found in a cache."""
    return [user(f"{seed}.{n}: write a long story about a fox.") for n in range(count)]


def questions(seed: int, count: int) -> list[Any]:
    """Each about a new 1024x768 JPEG."""
    urls = (data_uri(picture(seed * 100 + n)) for n in range(count))
    return [user(image_part(url), "What is in this picture?") for url in urls]


async def _all_at_once(url: str, chats: list[Any], tokens: int) -> tuple[float, list[Reply]]:
    start = time.monotonic()
    replies = await asyncio.gather(*(answer(url, each, tokens) for each in chats))
    return time.monotonic() - start, replies


async def solo(url: str, seed: int) -> Result:
    seconds, replies = await _all_at_once(url, stories(seed, 1), TEXT_TOKENS)
    return {"solo, tokens/s": TEXT_TOKENS / seconds}, replies


async def batch(url: str, seed: int) -> Result:
    seconds, replies = await _all_at_once(url, stories(seed, 16), TEXT_TOKENS)
    return {"batch, tokens/s": 16 * TEXT_TOKENS / seconds}, replies


async def burst(url: str, seed: int) -> Result:
    seconds, replies = await _all_at_once(url, questions(seed, 8), BURST_TOKENS)
    first = statistics.median(reply.first_token for reply in replies)
    return {"burst, requests/s": 8 / seconds, "burst: median first token, s": first}, replies


async def reuse(url: str, seed: int) -> Result:
    seen = image_part(data_uri(picture(seed * 100)))
    chats = {
        "new image": user(seen, "What is in this picture?"),
        "follow-up": user(seen, "Which colours are there?"),
        "moved": user("Look at this.", seen, "What is it?"),
    }
    return await _first_tokens(url, chats)


async def large_photo(url: str, seed: int) -> Result:
    part = image_part(photo(seed, 6000, 4000))
    chats = {"24 MP photo": user(part, "What is this?"), "24 MP again": user(part, "Who is there?")}
    return await _first_tokens(url, chats)


async def _first_tokens(url: str, chats: Mapping[str, Any]) -> Result:
    replies = {name: await answer(url, each) for name, each in chats.items()}
    figures = {f"{name}: first token, s": reply.first_token for name, reply in replies.items()}
    return figures, list(replies.values())


async def interference(url: str, seed: int) -> Result:
    four, stream = questions(seed, 4), Reply(time.monotonic())
    flowing = asyncio.create_task(chat(url, user("Tell a story."), 1800, into=stream))
    await asyncio.sleep(0.5)
    skipped = len(stream.times) - 1
    _, replies = await _all_at_once(url, four, 1)
    times = [*stream.times[skipped:], time.monotonic()]
    await drop([flowing])
    return {"longest gap beside 4 images, s": max(b - a for a, b in pairwise(times))}, replies


async def cancel(url: str, seed: int) -> Result:
    """A client cannot see a server go idle, so it times the next image, which waits for that."""
    last, *four = questions(seed, 5)
    doomed = [asyncio.create_task(chat(url, each, BURST_TOKENS)) for each in four]
    await asyncio.sleep(0.5)
    await drop(doomed)
    return await _first_tokens(url, {"new image after 4 are dropped": last})


WORKLOADS: Mapping[str, Callable[[str, int], Awaitable[Result]]] = {
    "solo": solo,
    "batch": batch,
    "burst": burst,
    "reuse": reuse,
    "photo": large_photo,
    "interference": interference,
    "cancel": cancel,
}

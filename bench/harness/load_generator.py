"""Clients that keep a server on a random model busy. A prompt there is a token for each byte."""

import asyncio
import random
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bench.harness.client import Reply, answer
from bench.harness.inputs import image_part, photo, user

_TEMPLATE_TOKENS = 19
_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # Qwen3-VL's defaults
_STRING = {"type": "string", "minLength": 5000}  # so that no reply ends early
_SCHEMA = {"schema": {"type": "object", "required": ["a"], "properties": {"a": _STRING}}}
KINDS: Mapping[str, Mapping[str, Any]] = {
    "top-k and top-p": _SAMPLED,
    "a penalty": _SAMPLED | {"repetition_penalty": 1.05},
    "a schema": {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}},
}


class Ask(NamedTuple):
    messages: list[dict[str, Any]]
    tokens: int
    fields: Mapping[str, Any] = {}


def text(tokens: int) -> list[dict[str, Any]]:
    """A new prompt of that length."""
    return user("".join(random.choices("abcdefghij ", k=max(1, tokens - _TEMPLATE_TOKENS))))


def photos(count: int, size: tuple[int, int] = (1024, 768)) -> list[list[dict[str, Any]]]:
    """Questions about new JPEGs."""
    with ThreadPoolExecutor() as pool:
        urls = pool.map(lambda _: photo(random.getrandbits(60), *size), range(count))
        return [user(image_part(url, "high"), "What is in this picture?") for url in urls]


async def crowd(url: str, asks: Iterable[Ask], width: int) -> tuple[float, list[Reply]]:
    """So many at a time. The seconds that all took, and the replies."""
    queue, replies, start = iter(asks), [], time.monotonic()

    async def client() -> None:
        for ask in queue:
            replies.append(await answer(url, ask.messages, ask.tokens, **ask.fields))

    async with asyncio.TaskGroup() as clients:
        for _ in range(width):
            clients.create_task(client())
    return time.monotonic() - start, replies

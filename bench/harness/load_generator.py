"""Concurrent clients that keep a server busy, from the benchmark's event loop.

The server runs a model from `bench.checkpoints.random_model`, which has a token for each byte of
a prompt.
"""

import asyncio
import random
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bench.harness.client import TimedReply, complete_chat
from bench.harness.inputs import Chat, image_part, photo, user

_NUM_TEMPLATE_TOKENS = 19
_QWEN3_VL_DEFAULTS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
# The string is so long that no reply ends early.
_LONG_STRING = {"type": "string", "minLength": 5000}
_SCHEMA = {"schema": {"type": "object", "required": ["a"], "properties": {"a": _LONG_STRING}}}
# These are the request fields of each way to sample, other than plain greedy decoding.
SAMPLING_VARIANTS: Mapping[str, Mapping[str, Any]] = {
    "top-k and top-p": _QWEN3_VL_DEFAULTS,
    "a penalty": _QWEN3_VL_DEFAULTS | {"repetition_penalty": 1.05},
    "a schema": {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}},
}


class LoadRequest(NamedTuple):
    """One request of a load: its chat, the length of its reply, and any further fields."""

    messages: Chat
    num_tokens: int
    fields: Mapping[str, Any] = {}


class LoadResult(NamedTuple):
    """The seconds that a whole load took, and its replies in the order in which they ended."""

    seconds: float
    replies: list[TimedReply]


def random_text_chat(num_prompt_tokens: int) -> Chat:
    """Return a new chat of random letters, whose prompt has this length with its template."""
    num_letters = max(1, num_prompt_tokens - _NUM_TEMPLATE_TOKENS)
    return user("".join(random.choices("abcdefghij ", k=num_letters)))


def random_photo_chats(num_chats: int, size: tuple[int, int] = (1024, 768)) -> list[Chat]:
    """Return chats that each ask about a new JPEG of this width and height."""
    width, height = size
    seeds = [random.getrandbits(60) for _ in range(num_chats)]
    with ThreadPoolExecutor() as pool:
        urls = pool.map(lambda seed: photo(seed, width, height), seeds)
        return [user(image_part(url, "high"), "What is in this picture?") for url in urls]


async def run_load(url: str, requests: Iterable[LoadRequest], concurrency: int) -> LoadResult:
    """Send the requests from `concurrency` clients, each of which has one in flight at a time."""
    unsent = iter(requests)
    replies = []
    start = time.monotonic()

    async def run_client() -> None:
        for request in unsent:
            reply = await complete_chat(url, request.messages, request.num_tokens, **request.fields)
            replies.append(reply)

    async with asyncio.TaskGroup() as clients:
        for _ in range(concurrency):
            clients.create_task(run_client())
    return LoadResult(time.monotonic() - start, replies)

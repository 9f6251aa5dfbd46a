"""The GPU benchmark's workloads over HTTP, with their targets on an H100 or an H200."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import torch

from bench.harness.client import TimedReply, disconnect, gaps, send_chat
from bench.harness.inputs import Chat
from bench.harness.load_generator import (
    SAMPLING_VARIANTS,
    LoadRequest,
    random_photo_chats,
    random_text_chat,
    run_load,
)
from bench.harness.report import Row, row

# These are the least tokens a second, by the number of streams.
_H100_TARGETS = {1: 160, 64: 7700, 256: 14400}
_H200_TARGETS = {1: 215, 64: 9000, 256: 16000}
_SMALL_PHOTO = (1024, 768)
_LARGE_PHOTO = (4032, 3024)


class ServingWorkloads:
    """The workloads for one server. With `shrunk`, each size is a sixteenth, and has no target."""

    def __init__(self, url: str, shrunk: bool) -> None:
        self._url = url
        self._shrunk = shrunk
        is_h200 = not shrunk and "H200" in torch.cuda.get_device_name()
        self._rate_targets = _H200_TARGETS if is_h200 else _H100_TARGETS

    def all(self) -> list[Callable[[], Awaitable[list[Row]]]]:
        """Return the workloads in the order in which they run."""
        return [self.greedy, self.sampled, self.first_tokens, self.images, self.beside_a_photo]

    async def greedy(self) -> list[Row]:
        """Measure the throughput of greedy decoding at each number of streams."""
        await run_load(self._url, [LoadRequest(random_text_chat(32), 4)], concurrency=1)
        rows = []
        for num_streams, target in self._rate_targets.items():
            rate = await self._measure_token_rate(num_streams)
            rows.append(self._row(f"{num_streams} streams, tokens/s", rate, at_least=target))
        return rows

    async def sampled(self) -> list[Row]:
        """Compare the throughput of each sampling variant with that of greedy decoding."""
        warm_up = [
            LoadRequest(random_text_chat(32), 4, fields) for fields in SAMPLING_VARIANTS.values()
        ]
        await run_load(self._url, warm_up, concurrency=1)
        greedy_rate = await self._measure_token_rate(64)
        rows = []
        for name, fields in SAMPLING_VARIANTS.items():
            share = await self._measure_token_rate(64, **fields) / greedy_rate
            rows.append(self._row(f"64 streams with {name} / greedy", share, at_least=0.95))
        return rows

    async def first_tokens(self) -> list[Row]:
        """Measure the time to first token of a long prompt and of new images, one at a time."""
        long_prompts = [random_text_chat(self._scaled(2048)) for _ in range(7)]
        prompt_ms = await self._measure_ttfts_ms(long_prompts)
        image_ms = await self._measure_ttfts_ms(await self._photo_chats(9, _SMALL_PHOTO))
        new_size_ms = await self._measure_ttfts_ms(await self._photo_chats(1, (1000, 700)))
        return [
            self._row("first token for a prompt of 2,048, ms", prompt_ms, at_most=55),
            self._row("first token for a new 1024x768 JPEG, ms", image_ms, at_most=45),
            self._row("first token for a JPEG of a new size, ms", new_size_ms),
        ]

    async def images(self) -> list[Row]:
        """Measure the throughput of requests that each bring a new image."""
        chats = await self._photo_chats(192, _SMALL_PHOTO)
        requests = [LoadRequest(chat, self._scaled(128)) for chat in chats]
        result = await run_load(self._url, requests, concurrency=self._scaled(64))
        rate = len(requests) / result.seconds
        return [self._row("new images a second at 64 streams", rate, at_least=28)]

    async def beside_a_photo(self) -> list[Row]:
        """Measure the longest gap between a stream's tokens while a 12 MP photo is served."""
        chats = await self._photo_chats(1, _LARGE_PHOTO)
        stream = TimedReply()
        streaming = asyncio.create_task(
            send_chat(self._url, random_text_chat(32), 30_000, into=stream)
        )
        try:
            while not (stream.chunk_times or streaming.done()):
                await asyncio.sleep(0.01)
            photo_ms = await self._measure_ttfts_ms(chats)
            longest_gap = max(gaps([*stream.chunk_times, time.monotonic()]))
        finally:
            await disconnect([streaming])
        return [
            self._row("first token for a 12 MP photo, ms", photo_ms),
            self._row("a stream's longest gap beside it, ms", longest_gap * 1000, at_most=100),
        ]

    def _scaled(self, size: int) -> int:
        return math.ceil(size / 16) if self._shrunk else size

    def _row(self, name: str, values: float | list[float], **target: float) -> Row:
        if self._shrunk:
            return row(name, values)
        return row(name, values, **target)

    async def _photo_chats(self, num_chats: int, size: tuple[int, int]) -> list[Chat]:
        width, height = size
        scaled_size = (self._scaled(width), self._scaled(height))
        return await asyncio.to_thread(random_photo_chats, self._scaled(num_chats), scaled_size)

    async def _measure_token_rate(self, num_streams: int, **fields: Any) -> float:
        """Return the tokens a second, with 128 in and out, and five requests for each client."""
        concurrency = self._scaled(num_streams)
        num_tokens = self._scaled(128)
        requests = [
            LoadRequest(random_text_chat(num_tokens), num_tokens, fields)
            for _ in range(5 * concurrency)
        ]
        result = await run_load(self._url, requests, concurrency)
        return len(requests) * num_tokens / result.seconds

    async def _measure_ttfts_ms(self, chats: list[Chat]) -> list[float]:
        result = await run_load(self._url, [LoadRequest(chat, 1) for chat in chats], concurrency=1)
        return [reply.ttft * 1000 for reply in result.replies]

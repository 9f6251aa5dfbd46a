"""The GPU benchmark's workloads through HTTP, with their targets on an H100 or an H200."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from typing import Any

import torch

from bench.harness.client import Reply, chat, drop
from bench.harness.load_generator import KINDS, Ask, crowd, photos, text
from bench.harness.report import Row, row

_H100, _H200 = {1: 160, 64: 7700, 256: 14400}, {1: 215, 64: 9000, 256: 16000}  # tokens/s
_SMALL, _LARGE = (1024, 768), (4032, 3024)


class Workloads:
    """`shrunk` ones have a sixteenth of each size, and no targets."""

    def __init__(self, url: str, shrunk: bool) -> None:
        self._url, self._shrunk = url, shrunk
        self._rates = _H200 if not shrunk and "H200" in torch.cuda.get_device_name() else _H100

    def all(self) -> list[Callable[[], Awaitable[list[Row]]]]:
        return [self.greedy, self.sampled, self.first_tokens, self.pictures, self.beside_a_photo]

    def _size(self, size: int) -> int:
        return -(-size // 16) if self._shrunk else size

    def _row(self, name: str, values: float | list[float], **target: float) -> Row:
        return row(name, values, **({} if self._shrunk else target))

    async def _photos(self, count: int, size: tuple[int, int]) -> list[Any]:
        width, height = map(self._size, size)
        return await asyncio.to_thread(photos, self._size(count), (width, height))

    async def _rate(self, streams: int, **fields: Any) -> float:
        """Tokens a second, with 128 in and out and five requests for each client."""
        streams, tokens = self._size(streams), self._size(128)
        asks = [Ask(text(tokens), tokens, fields) for _ in range(5 * streams)]
        return len(asks) * tokens / (await crowd(self._url, asks, streams))[0]

    async def greedy(self) -> list[Row]:
        await crowd(self._url, [Ask(text(32), 4)], 1)
        return [
            self._row(f"{streams} streams, tokens/s", await self._rate(streams), at_least=target)
            for streams, target in self._rates.items()
        ]

    async def sampled(self) -> list[Row]:
        await crowd(self._url, [Ask(text(32), 4, fields) for fields in KINDS.values()], 1)
        greedy = await self._rate(64)
        return [
            self._row(
                f"64 streams with {name} / greedy",
                await self._rate(64, **fields) / greedy,
                at_least=0.95,
            )
            for name, fields in KINDS.items()
        ]

    async def _firsts(self, chats: list[Any]) -> list[float]:
        _, replies = await crowd(self._url, [Ask(each, 1) for each in chats], 1)
        return [reply.first_token * 1000 for reply in replies]

    async def first_tokens(self) -> list[Row]:
        prompts = await self._firsts([text(self._size(2048)) for _ in range(7)])
        pictures = await self._firsts(await self._photos(9, _SMALL))
        unseen = await self._firsts(await self._photos(1, (1000, 700)))
        return [
            self._row("first token for a prompt of 2,048, ms", prompts, at_most=55),
            self._row("first token for a new 1024x768 JPEG, ms", pictures, at_most=45),
            self._row("first token for a JPEG of a new size, ms", unseen),
        ]

    async def pictures(self) -> list[Row]:
        asks = [Ask(each, self._size(128)) for each in await self._photos(192, _SMALL)]
        seconds, _ = await crowd(self._url, asks, self._size(64))
        return [self._row("new pictures a second at 64 streams", len(asks) / seconds, at_least=28)]

    async def beside_a_photo(self) -> list[Row]:
        question, stream = await self._photos(1, _LARGE), Reply(time.monotonic())
        flowing = asyncio.create_task(chat(self._url, text(32), 30_000, into=stream))
        try:
            while not (stream.times or flowing.done()):
                await asyncio.sleep(0.01)
            first = await self._firsts(question)
            gap = max(b - a for a, b in pairwise([*stream.times, time.monotonic()]))
        finally:
            await drop([flowing])
        return [
            self._row("first token for a 12 MP photo, ms", first),
            self._row("a stream's longest gap beside it, ms", gap * 1000, at_most=100),
        ]

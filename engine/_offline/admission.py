"""Admits the items of all calls to one `LLM`, so that the engine is full and never overloaded.

It runs on the event loop. Items are admitted in the order in which they arrive.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import anyio
from msgspec.structs import replace

from engine._api.errors import InvalidRequestError, OverloadedError
from engine._api.options import RequestOptions
from engine._api.params import SamplingParams
from engine._api.preprocessed import Preprocessed, Prompt, RawPrompt
from engine._api.results import Embedding, Output
from engine._runtime.engine import Engine
from media import ByteBudget, Reservation

T = TypeVar("T")

_POLL_SECONDS = 0.02


class Admission:
    """Runs single items on the engine, at most `max_running` at once."""

    def __init__(self, engine: Engine) -> None:
        settings = engine.settings
        self._engine = engine
        # A second batch waits in the scheduler, so a slot is refilled in the step that frees it.
        self.max_running = min(2 * settings.max_num_seqs, settings.max_requests)
        self._running = anyio.Semaphore(self.max_running, fast_acquire=True)
        self._queue = anyio.Lock(fast_acquire=True)
        # Fewer load their media at once, as a download spends its timeout while it waits.
        self._max_loading = max(1, settings.max_downloads // 2)
        self._loading = ByteBudget(self._max_loading)  # Here it counts items, and not bytes.

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None, options: RequestOptions
    ) -> Output:
        """Return the reply to one prompt, once its turn has come."""
        start = partial(self._engine.stream, prompt, params, **options)
        try:
            async with self._turn() as share, AsyncExitStack() as stack:
                stream = await self._load(share, lambda: stack.enter_async_context(start()))
                return await stream.read_all()
        except InvalidRequestError as error:
            if error.param == "messages" and isinstance(prompt, RawPrompt | Preprocessed):
                raise error.with_param("prompt") from None
            raise

    async def embed(self, index: int, prompt: Prompt, keywords: Mapping[str, Any]) -> Embedding:
        """Return the vector of one input, which its errors and notices call `inputs[index]`."""

        def rename(path: str) -> str:
            return path.replace("inputs[0]", f"inputs[{index}]", 1)

        try:
            async with self._turn() as share:
                [embedding] = await self._load(
                    share, lambda: self._engine.embed([prompt], **keywords)
                )
        except InvalidRequestError as error:
            raise error.with_param(error.param and rename(error.param)) from None
        return replace(
            embedding,
            scaled_media={rename(path): size for path, size in embedding.scaled_media.items()},
            dropped_frames={rename(path): n for path, n in embedding.dropped_frames.items()},
            ignored_fields=tuple(map(rename, embedding.ignored_fields)),
            dropped_input=tuple(map(rename, embedding.dropped_input)),
        )

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[Reservation]:
        """Wait for a place among the running items, and yield one among those that load."""
        with ExitStack() as stack:
            # Only one item waits at a time, or a newcomer could start before one that has just
            # been woken. The engine draws its seeds in the order in which items start.
            async with self._queue:
                await self._running.acquire()
                stack.callback(self._running.release)
                share = await self._loading.reserve(1)
                stack.callback(share.release)
            yield share

    async def _load(self, share: Reservation, start: Callable[[], Awaitable[T]]) -> T:
        """Start a request. If other items hold the memory that it needs, start it again alone.

        The engine lets local media wait for memory, but refuses a download that finds none.
        """
        try:
            return await start()
        except OverloadedError:
            pass
        finally:
            share.release()

        everything = await self._loading.reserve(self._max_loading)
        try:
            # The items that are loaded already give their memory back at their first token.
            while self._engine.stats().media_bytes_held:
                await anyio.sleep(_POLL_SECONDS)
            return await start()
        finally:
            everything.release()

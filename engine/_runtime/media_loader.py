"""Takes a request's media parts to preprocessed items, within the memory that requests may hold."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

import media
from engine._api.errors import InvalidRequestError, OverloadedError, TooLargeError
from engine._api.settings import Settings, media_policy
from engine._inputs.chat import Part
from engine._inputs.media_processor import MediaItem, MediaPlan, MediaProcessor, Options
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.shared_cache import SharedCache

T = TypeVar("T")


class MediaLoader:
    """Owned by the event loop."""

    def __init__(
        self,
        processor: MediaProcessor,
        settings: Settings,
        pools: Pools,
        tasks: TaskGroup,
        metrics: Metrics,
    ) -> None:
        self._processor = processor
        self._loader = media.Loader(media_policy(settings), pools.io, pools.cpu)
        self._cpu, self._workers = pools.cpu, pools.workers
        self._metrics = metrics
        self._memory = settings.media_memory_bytes
        self._fetched = 0
        self.budget = media.ByteBudget(self._memory)
        self.cache = SharedCache(int(settings.mm_processor_cache_gb * 2**30), MediaItem.size, tasks)

    async def load(
        self,
        parts: Sequence[Part],
        options: Options,
        check_tokens: Callable[[int], None],
        held: ExitStack,
    ) -> list[MediaItem]:
        """Nothing is decoded until `check_tokens` has accepted the cost and the memory for all
        parts is reserved, in one go: part by part, two requests could wait for each other.
        Closing `held` gives the memory back."""
        fetched = 0

        def charge(size: int) -> None:
            # A download cannot wait for room, as its size is unknown until it ends.
            nonlocal fetched
            if fetched + size > self._memory:
                raise media.MediaTooLarge(f"the request's files exceed {self._memory:,} bytes")
            if self._fetched + size > self._memory:
                raise OverloadedError("waiting requests hold too much downloaded media")
            fetched += size
            self._fetched += size

        try:
            plans = await _for_each(parts, [partial(self._plan, p, options, charge) for p in parts])
            check_tokens(sum(plan.cost.tokens for plan in plans))
            kept = sum(plan.cost.bytes for plan in plans)
            scratch = sum(sorted(plan.scratch for plan in plans)[-self._workers :])
            reservation = await self.reserve(kept + scratch, held)
            loads = [partial(self.cache.get, p.key, partial(self._make, p)) for p in plans]
            items = await _for_each(parts, loads)
            reservation.shrink(kept)
            return items
        finally:
            self._fetched -= fetched

    async def reserve(self, size: int, held: ExitStack) -> media.Reservation:
        try:
            with self._metrics.stage("wait"):
                reservation = await self.budget.reserve(size)
        except media.MediaError as error:
            raise InvalidRequestError(f"{error} (media_memory_bytes)", "messages") from None
        held.callback(reservation.release)
        return reservation

    async def _plan(self, part: Part, options: Options, charge: Callable[[int], None]) -> MediaPlan:
        source = part.source
        if isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if isinstance(source, str | bytes | Path):
            with self._metrics.stage("fetch"):
                source = await self._loader.read(source, charge)
        with self._metrics.stage("inspect"):
            return await self._cpu.run(self._processor.plan, part, source, options)

    async def _make(self, plan: MediaPlan) -> MediaItem:
        with self._metrics.stage("preprocess"):
            return await self._cpu.run(plan.make)


async def _for_each(parts: Sequence[Part], jobs: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run a job for each part, all at once. The first failure cancels the rest, and is raised."""
    results: dict[int, T] = {}
    failures: list[Exception] = []

    async def run(index: int) -> None:
        try:
            results[index] = await jobs[index]()
        except media.MediaError as error:
            kind = TooLargeError if isinstance(error, media.MediaTooLarge) else InvalidRequestError
            failures.append(kind(str(error), parts[index].where))
        except Exception as error:
            failures.append(error)
        if failures:
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for index in range(len(jobs)):
            tasks.start_soon(run, index)
    if failures:
        del failures[1:]
        raise failures.pop()  # left in the list, it would form a cycle that keeps the media alive
    return [results[index] for index in range(len(jobs))]

"""Takes a request's media parts to preprocessed items, within the memory that requests may hold."""

import math
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

import media
from engine._api.errors import InvalidRequestError, OverloadedError, TooLargeError
from engine._api.results import Sizes
from engine._api.settings import Settings, media_policy
from engine._inputs.chat import Part
from engine._inputs.fitting import Room, cap
from engine._inputs.media_processor import MediaItem, MediaPlan, MediaProcessor, Options
from engine._runtime.memory import Hold, MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.shared_cache import SharedCache

T = TypeVar("T")
_RETRY_SECONDS = 0.1


class MediaLoader:
    """Owned by the event loop."""

    def __init__(
        self,
        processor: MediaProcessor,
        settings: Settings,
        pools: Pools,
        tasks: TaskGroup,
        metrics: Metrics,
        budget: MemoryBudget,
    ) -> None:
        self._processor = processor
        self._loader = media.Loader(media_policy(settings), pools.io, pools.cpu)
        self._cpu, self._workers = pools.cpu, pools.workers
        self._fetches = max(1, settings.max_downloads // 4)  # at once, for one request
        self._metrics = metrics
        self._budget = budget
        self._call_soon = media.loop_caller()
        self.cache = SharedCache(int(settings.mm_processor_cache_gb * 2**30), MediaItem.size, tasks)

    async def load(
        self, parts: Sequence[Part], options: Options, room: Room, held: ExitStack
    ) -> tuple[list[MediaItem], Sizes]:
        """The items, and the sizes of those that were scaled down to fit the `room`.

        Nothing is decoded until the cost is known to fit and the memory for all parts is reserved,
        in one go: part by part, two requests could wait for each other. Closing `held` gives the
        memory back.
        """
        while True:
            try:
                return await self._load(parts, options, room, held)
            except OverloadedError:
                # A program's own files can wait, as it holds no body and nothing is fetched twice.
                if self._budget.has_input or any(map(_is_remote, parts)):
                    raise
            await anyio.sleep(_RETRY_SECONDS)

    async def _load(
        self, parts: Sequence[Part], options: Options, room: Room, held: ExitStack
    ) -> tuple[list[MediaItem], Sizes]:
        with self._budget.input() as files:
            share = max(1, self._fetches // len(parts))  # for the frames of each
            jobs = [partial(self._inspect, part, options, files.add, share) for part in parts]
            sources, full = zip(*await _for_each(parts, jobs, self._fetches), strict=True)
            plans, marks = full, 0  # the tokens around the embeddings are known only afterwards
            sizes = [plan.cost.tokens for plan in full if plan.scalable]
            while True:
                if scaling := bool(sizes) and room.must_scale(_tokens(full) + marks):
                    most = cap(sizes, room.for_media - marks - _tokens(full) + sum(sizes))
                    again = [
                        partial(self._plan, *each, options, most)
                        for each in zip(parts, sources, strict=True)
                    ]
                    plans = tuple(await _for_each(parts, again, self._workers))
                room.check(_tokens(plans))
                with ExitStack() as attempt:
                    items = await self._make_all(parts, plans, attempt)
                    tokens = sum(item.tokens for item in items)
                    if marks or not sizes or not room.must_scale(tokens, scaling):
                        held.push(attempt.pop_all())
                        break
                marks, items = max(1, tokens - _tokens(plans)), []
        changed = zip(parts, full, plans, strict=True)
        return items, {part.where: b.cost.size for part, a, b in changed if a.cost != b.cost}

    async def _inspect(
        self, part: Part, options: Options, charge: Callable[[int], None], at_once: int
    ) -> tuple[object, MediaPlan]:
        if frames := part.frames():
            jobs = [partial(self._fetch, frame.source, charge) for frame in frames]
            source: object = await _for_each(frames, jobs, at_once)
        else:
            source = await self._fetch(part.source, charge)
        return source, await self._plan(part, source, options)

    async def _plan(
        self, part: Part, source: object, options: Options, most: float = math.inf
    ) -> MediaPlan:
        with self._metrics.stage("inspect"):
            return await self._cpu.run(self._processor.plan, part, source, options, most)

    async def _fetch(self, source: object, charge: Callable[[int], None]) -> object:
        """The bytes that `source` stands for. A decoded object is passed on as it is."""
        if isinstance(source, bytearray | memoryview):
            charge(memoryview(source).nbytes)
            source = bytes(source)
        elif isinstance(source, str) and source.startswith("data:;"):
            charge(len(source))  # a copy of the bare base64 that the caller gave
        if not isinstance(source, str | bytes | Path):
            return source
        with self._metrics.stage("fetch"):
            return await self._loader.read(source, charge)

    async def _make_all(
        self, parts: Sequence[Part], plans: Sequence[MediaPlan], held: ExitStack
    ) -> list[MediaItem]:
        """As many at once as there are workers, if their scratch fits a quarter of the budget."""
        kept = sum(plan.cost.bytes for plan in plans)
        largest = sorted((plan.scratch for plan in plans), reverse=True)[: self._workers]
        most = min(self._budget.capacity // 4, self._budget.room - kept)
        at_once = max(1, sum(scratch <= most for scratch in accumulate(largest)))
        hold = await self.reserve(kept + sum(largest[:at_once]), held)
        jobs = [partial(self.cache.get, p.key, partial(self._make, p, hold)) for p in plans]
        items = await _for_each(parts, jobs, at_once)
        hold.resize(kept)
        return items

    async def _make(self, plan: MediaPlan, hold: Hold) -> MediaItem:
        with self._metrics.stage("preprocess"):
            return await self.run(plan.make, hold)

    async def reserve(self, size: int, held: ExitStack) -> Hold:
        with self._metrics.stage("wait"):
            hold = await self._budget.work(size)
        held.callback(hold.release)
        return hold

    async def run(self, work: Callable[[], T], hold: Hold) -> T:
        """In a media worker. Even if cancelled, `hold` stays whole until the worker has stopped."""
        unpin, duty = hold.pin(), threading.Lock()  # whichever side takes it unpins

        def job() -> T:
            if not duty.acquire(blocking=False):
                raise RuntimeError("cancelled before it started")
            try:
                return work()
            finally:
                self._call_soon(unpin)

        try:
            return await self._cpu.run(job)
        finally:
            if duty.acquire(blocking=False):
                unpin()


def _is_remote(part: Part) -> bool:
    sources = [each.source for each in part.frames() or [part]]
    return any(isinstance(s, str) and s[:80].lstrip().lower().startswith("http") for s in sources)


def _tokens(plans: Sequence[MediaPlan]) -> int:
    return sum(plan.cost.tokens for plan in plans)


async def _for_each(
    parts: Sequence[Part], jobs: Sequence[Callable[[], Awaitable[T]]], at_once: int
) -> list[T]:
    """Run a job for each part. The first failure cancels the rest, and is raised.

    Only `at_once` of them are in any queue, so another request never waits behind all of them.
    """
    results: dict[int, T] = {}
    failures: list[Exception] = []
    indices = iter(range(len(jobs)))

    async def run() -> None:
        for index in indices:
            try:
                results[index] = await jobs[index]()
            except media.MediaTooLarge as error:
                failures.append(TooLargeError(str(error), parts[index].where))
            except media.MediaError as error:
                failures.append(InvalidRequestError(str(error), parts[index].where))
            except Exception as error:
                failures.append(error)
            if failures:
                tasks.cancel_scope.cancel()
                return

    async with anyio.create_task_group() as tasks:
        for _ in range(min(at_once, len(jobs))):
            tasks.start_soon(run)
    if failures:
        del failures[1:]
        raise failures.pop()  # left in the list, it would form a cycle that keeps the media alive
    return [results[index] for index in range(len(jobs))]

"""Takes a request's media parts to preprocessed items, within the memory that requests may hold."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec.structs import replace

import media
from engine._api.errors import InvalidRequestError, OverloadedError, TooLargeError
from engine._api.results import Sizes
from engine._api.settings import Settings, media_policy
from engine._inputs.chat import Part
from engine._inputs.fitting import Room, cap
from engine._inputs.media_processor import MediaItem, MediaPlan, MediaProcessor, Options
from engine._inputs.pages import Document, Page, check_fit, naming_page, page_limit
from engine._runtime.documents import Documents
from engine._runtime.jobs import HeldJobs
from engine._runtime.memory import MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.shared_cache import SharedCache

T = TypeVar("T")
# Gives the prompt as many places for each part as it has pages, and says what room that leaves.
Widen = Callable[[list[int]], Awaitable[Room]]
_RETRY_SECONDS = 0.1


class Loaded(msgspec.Struct, frozen=True):
    items: list[list[MediaItem]]  # of each part: one, or one for each page that it chose
    page_counts: list[int | None]  # of each part's file, if that is a document
    scaled: Sizes = {}  # of those that were scaled down to fit

    @property
    def all(self) -> list[MediaItem]:
        return [item for items in self.items for item in items]


class _Piece(msgspec.Struct, frozen=True):
    """What becomes one item: a part, or a page of it."""

    part: Part
    source: object
    plan: MediaPlan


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
        self._processor, self._settings = processor, settings
        self._loader = media.Loader(media_policy(settings), pools.io, pools.cpu)
        self._cpu, self._workers = pools.cpu, pools.workers
        self._fetches = max(1, settings.max_downloads // 4)  # at once, for one request
        self._metrics = metrics
        self._budget = budget
        self.jobs = HeldJobs(budget, metrics)
        self._documents = Documents(pools, self.jobs, budget.capacity)
        self.cache = SharedCache(int(settings.mm_processor_cache_gb * 2**30), MediaItem.size, tasks)

    async def load(
        self,
        parts: Sequence[Part],
        options: Options,
        room: Room,
        held: ExitStack,
        widen: Widen | None = None,
    ) -> Loaded:
        """Without `widen`, a part may have one page only.

        Nothing is decoded until the cost is known to fit and the memory for all parts is reserved,
        in one go: part by part, two requests could wait for each other. Closing `held` gives the
        memory back.
        """
        while True:
            try:
                with self._budget.input() as files:
                    return await self._load(parts, options, room, held, widen, files.add)
            except OverloadedError:
                # A program's own files can wait, as it holds no body and nothing is fetched twice.
                if self._budget.has_input or any(map(_is_remote, parts)):
                    raise
            await anyio.sleep(_RETRY_SECONDS)

    async def _load(
        self,
        parts: Sequence[Part],
        options: Options,
        room: Room,
        held: ExitStack,
        widen: Widen | None,
        charge: Callable[[int], None],
    ) -> Loaded:
        admit = page_limit(parts, self._settings, widen is not None)
        share = max(1, self._fetches // len(parts))  # for the frames of each
        jobs = [partial(self._inspect, part, options, charge, share, admit) for part in parts]
        documents, groups = zip(*await _for_each(parts, jobs, self._fetches), strict=True)
        full = [piece for group in groups for piece in group]
        check = partial(check_fit, parts, documents)
        if widen and len(full) > len(parts):
            check(room, _tokens([piece for piece in full if not piece.plan.scalable]))
            room = await widen([len(group) for group in groups])
        pieces, items = await self._fit(full, options, room, held, check)
        made = iter(items)
        scaled = {
            piece.part.where: piece.plan.cost.size
            for before, piece in zip(full, pieces, strict=True)
            if piece.plan.limited or piece.plan.cost != before.plan.cost
        }
        return Loaded(
            [list(islice(made, len(group))) for group in groups],
            [document and document.count for document in documents],
            scaled,
        )

    async def _fit(
        self,
        full: list[_Piece],
        options: Options,
        room: Room,
        held: ExitStack,
        check: Callable[[Room, int], None],
    ) -> tuple[list[_Piece], list[MediaItem]]:
        """The pieces, scaled down to fit the `room` if need be, and their items."""
        pieces, marks = full, 0  # the tokens around the embeddings are known only afterwards
        sizes = [piece.plan.cost.tokens for piece in full if piece.plan.scalable]
        while True:
            if scaling := bool(sizes) and room.must_scale(_tokens(full) + marks):
                most = cap(sizes, room.for_media - marks - _tokens(full) + sum(sizes))
                again = [partial(self._scaled, piece, options, most) for piece in full]
                pieces = await _for_each([piece.part for piece in full], again, self._workers)
            check(room, _tokens(pieces))
            room.check(_tokens(pieces))
            with ExitStack() as attempt:
                items = await self._make_all(pieces, attempt)
                tokens = sum(item.tokens for item in items)
                if marks or not sizes or not room.must_scale(tokens, scaling):
                    check(room, tokens)
                    held.push(attempt.pop_all())
                    return pieces, items
            marks, items = max(1, tokens - _tokens(pieces)), []

    async def _inspect(
        self,
        part: Part,
        options: Options,
        charge: Callable[[int], None],
        at_once: int,
        admit: Callable[[Document], None],
    ) -> tuple[Document | None, list[_Piece]]:
        if frames := part.frames():
            jobs = [partial(self._fetch, frame.source, charge) for frame in frames]
            source: object = await _for_each(frames, jobs, at_once)
        else:
            source = await self._fetch(part.source, charge)
        if not (document := await self._documents.open(part, source, options.salt)):
            return None, [await self._plan(part, source, options)]
        admit(document)
        pages = [await self._plan(part, document.page(n), options) for n in document.numbers]
        if len(pages) > 1:  # all would be too small to read, where the caller could choose some
            pages = [replace(page, plan=replace(page.plan, scalable=False)) for page in pages]
        return document, pages

    async def _plan(
        self, part: Part, source: object, options: Options, most: float = math.inf
    ) -> _Piece:
        with self._metrics.stage("inspect"), naming_page(source):
            plan = await self._cpu.run(self._processor.plan, part, source, options, most)
        return _Piece(part, source, plan)

    async def _scaled(self, piece: _Piece, options: Options, most: float) -> _Piece:
        if not piece.plan.scalable:
            return piece
        return await self._plan(piece.part, piece.source, options, most)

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

    async def _make_all(self, pieces: Sequence[_Piece], held: ExitStack) -> list[MediaItem]:
        """A request whose pages are all in the cache does not wait for a turn to draw them."""
        to_draw = {piece.plan.key for piece in pieces if piece.plan.drawn_at}
        known = {key: self.cache.values[key] for key in to_draw if key in self.cache.values}
        attempt = partial(self._attempt, pieces, held, known)
        return await (self._documents.in_turn(attempt) if to_draw - known.keys() else attempt(0))

    async def _attempt(
        self, pieces: Sequence[_Piece], held: ExitStack, known: dict[str, MediaItem], pdfium: int
    ) -> list[MediaItem]:
        """As many at once as there are workers, if their scratch fits a quarter of the budget.

        With memory for `pdfium`, it is one at a time, as a turn is the right to one process.
        """
        kept = sum(piece.plan.cost.bytes for piece in pieces)
        largest = sorted((piece.plan.scratch for piece in pieces), reverse=True)[: self._workers]
        most = min(self._budget.capacity // 4, self._budget.room - kept)
        at_once = 1 if pdfium else max(1, sum(scratch <= most for scratch in accumulate(largest)))

        async def make(piece: _Piece) -> MediaItem:
            if item := known.get(piece.plan.key):  # the cache has lost it meanwhile
                return item
            with self._metrics.stage("preprocess"), naming_page(page := piece.source):
                if piece.plan.drawn_at and isinstance(page, Page):
                    return await self._documents.make(page, piece.plan, pdfium, hold)
                return await self.jobs.run(piece.plan.make, hold, self._cpu)

        with ExitStack() as attempt:
            hold = await self.jobs.reserve(kept + sum(largest[:at_once]) + pdfium, attempt)
            jobs = [partial(self.cache.get, p.plan.key, partial(make, p)) for p in pieces]
            items = await _for_each([piece.part for piece in pieces], jobs, at_once)
            hold.resize(kept)
            held.push(attempt.pop_all())
        return items


def _is_remote(part: Part) -> bool:
    sources = [each.source for each in part.frames() or [part]]
    return any(isinstance(s, str) and s[:80].lstrip().lower().startswith("http") for s in sources)


def _tokens(pieces: Sequence[_Piece]) -> int:
    return sum(piece.plan.cost.tokens for piece in pieces)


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

"""Takes a request's media parts to preprocessed items, within the memory that requests may hold."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec.structs import replace

import media
from engine._api.errors import InvalidRequestError, TooLargeError
from engine._api.results import Adjustments
from engine._api.settings import Settings, media_policy
from engine._inputs.chat import Part
from engine._inputs.fitting import MessageBudget, Room, cap
from engine._inputs.media_processor import MediaItem, MediaPlan, MediaProcessor, Options
from engine._inputs.pages import Document, Page, check_fit, naming_page, page_limit
from engine._runtime.documents import Documents
from engine._runtime.jobs import HeldJobs
from engine._runtime.memory import MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.shared_cache import SharedCache
from engine._runtime.siblings import current_siblings

T = TypeVar("T")
# Gives the prompt as many places for each part as it has pages, and says what room that leaves.
Widen = Callable[[list[int]], Awaitable[Room]]


class Surroundings(msgspec.Struct, frozen=True):
    """Describes the text around a prompt's media."""

    room: Room  # that all of the text leaves
    message_tokens: Mapping[int, int] = {}  # of each message's own text
    text_bytes: int = 0  # that tokenising it again will take
    widen: Widen | None = None  # Without this, a part may have one page only.


class Loaded(msgspec.Struct, frozen=True):
    items: list[list[MediaItem]]  # of each part: one, or one for each page that it chose
    page_counts: list[int | None]  # of each part's file, if that is a document
    adjustments: Adjustments = Adjustments()

    @property
    def all(self) -> list[MediaItem]:
        return [item for items in self.items for item in items]


class _Piece(msgspec.Struct, frozen=True):
    """What becomes one item: a part, or a page of it."""

    part: Part
    source: object
    plan: MediaPlan


class _Message:
    """Holds one message's pieces at their `full` size, and as they are `sized` to its budget."""

    def __init__(self, full: list[_Piece], budget: MessageBudget) -> None:
        self.full = full
        self.sized = full
        self._budget = budget
        self._scalable = [piece.plan.cost.tokens for piece in full if piece.plan.scalable]
        self._marks = 0  # the tokens around its embeddings, once they have put it over its budget
        self._settled = not self._scalable

    def most_for_each(self) -> int | None:
        """Return the tokens that each scalable piece may keep, or None if nothing is to change."""
        tokens = _tokens(self.full) + self._marks
        if self._settled or not self._budget.must_scale(tokens):
            return None
        return cap(self._scalable, self._budget.for_scalable(tokens - sum(self._scalable)))

    @property
    def least_tokens(self) -> int:
        """A lower bound on its tokens, which allows for its being sized once more."""
        tokens = _tokens(self.sized)
        may_shrink = not (self._settled or self._marks) and self._budget.must_scale(2 * tokens)
        return tokens // 2 if may_shrink else tokens

    def settle(self, items: list[MediaItem]) -> bool:
        """Return whether these items of its sized pieces are final."""
        tokens = sum(item.tokens for item in items)
        is_over = self._budget.must_scale if self.sized is self.full else self._budget.is_missed_by
        if self._settled or self._marks or not is_over(tokens):
            self._settled = True
        else:
            self._marks = max(1, tokens - _tokens(self.sized))
        return self._settled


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
        self, parts: Sequence[Part], options: Options, around: Surroundings, held: ExitStack
    ) -> Loaded:
        """Return the parts' items. Closing `held` gives their memory back.

        Nothing is decoded until the cost is known to fit and the memory for all parts is reserved,
        in one go: part by part, two requests could wait for each other.
        """

        async def attempt() -> Loaded:
            with self._budget.input() as files:
                return await self._load(parts, options, around, held, files.add)

        if any(map(_is_remote, parts)):  # Another attempt would download them again.
            return await attempt()
        return await self._budget.patiently(attempt)

    async def _load(
        self,
        parts: Sequence[Part],
        options: Options,
        around: Surroundings,
        held: ExitStack,
        charge: Callable[[int], None],
    ) -> Loaded:
        admit = page_limit(parts, self._settings, around.widen is not None)
        share = max(1, self._fetches // len(parts))  # for the frames of each
        siblings = current_siblings.get()

        async def inspect(index: int, part: Part) -> tuple[Document | None, list[_Piece]]:
            fetch = partial(self._inspect, part, options, share)
            if not (siblings and index < siblings.shared_parts):
                return await fetch(admit, charge)
            # Whichever input loads a shared document, each counts its pages against its own limit.
            alone = page_limit([part], self._settings, several=True)
            document, pieces = await siblings.load_once(index, partial(fetch, alone))
            if document:
                admit(document)
            return document, pieces

        jobs = [partial(inspect, index, part) for index, part in enumerate(parts)]
        documents, groups = zip(*await _for_each(parts, jobs, self._fetches), strict=True)
        full = [piece for group in groups for piece in group]
        check = partial(check_fit, parts, documents)
        if around.widen and len(full) > len(parts):
            check(around.room, _tokens([piece for piece in full if not piece.plan.scalable]))
            around = replace(around, room=await around.widen([len(group) for group in groups]))
        pieces, items = await self._fit(full, options, around, held, check)
        made = iter(items)
        return Loaded(
            [list(islice(made, len(group))) for group in groups],
            [document and document.count for document in documents],
            _adjustments(full, pieces),
        )

    async def _fit(
        self,
        full: list[_Piece],
        options: Options,
        around: Surroundings,
        held: ExitStack,
        check: Callable[[Room, int], None],
    ) -> tuple[list[_Piece], list[MediaItem]]:
        """Return the pieces, with each message's scaled down to fit if need be, and their items.

        The tokens around an item's embeddings are known only once it is made. A message that they
        put over its budget is sized once more, with those tokens counted.
        """
        room = around.room
        messages = [
            _Message(list(pieces), MessageBudget(room.context, around.message_tokens.get(index, 0)))
            for index, pieces in groupby(full, lambda piece: piece.part.message)
        ]
        while True:
            for message in messages:
                await self._size(message, options)
            pieces = [piece for message in messages for piece in message.sized]
            least = sum(message.least_tokens for message in messages)
            check(room, least)
            room.check(least)
            with ExitStack() as attempt:
                items = await self._make_all(pieces, around.text_bytes, attempt)
                made = iter(items)
                settled = [each.settle(list(islice(made, len(each.full)))) for each in messages]
                if all(settled):
                    check(room, sum(item.tokens for item in items))
                    held.push(attempt.pop_all())
                    return pieces, items
            del items, made

    async def _size(self, message: _Message, options: Options) -> None:
        most = message.most_for_each()
        if most is not None:
            jobs = [partial(self._scaled, piece, options, most) for piece in message.full]
            parts = [piece.part for piece in message.full]
            message.sized = await _for_each(parts, jobs, self._workers)

    async def _inspect(
        self,
        part: Part,
        options: Options,
        at_once: int,
        admit: Callable[[Document], None],
        charge: Callable[[int], None],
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

    async def _make_all(
        self, pieces: Sequence[_Piece], text_bytes: int, held: ExitStack
    ) -> list[MediaItem]:
        """A request whose pages are all in the cache does not wait for a turn to draw them."""
        to_draw = {piece.plan.key for piece in pieces if piece.plan.drawn_at}
        known = {key: self.cache.values[key] for key in to_draw if key in self.cache.values}
        attempt = partial(self._attempt, pieces, text_bytes, held, known)
        return await (self._documents.in_turn(attempt) if to_draw - known.keys() else attempt(0))

    async def _attempt(
        self,
        pieces: Sequence[_Piece],
        text_bytes: int,
        held: ExitStack,
        known: dict[str, MediaItem],
        pdfium: int,
    ) -> list[MediaItem]:
        """As many at once as there are workers, if their scratch fits a quarter of the budget.

        With memory for `pdfium`, it is one at a time, as a turn is the right to one process.
        """
        kept = text_bytes + sum(piece.plan.cost.bytes for piece in pieces)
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


def _adjustments(full: Sequence[_Piece], sized: Sequence[_Piece]) -> Adjustments:
    scaled = {}
    dropped_frames = {}
    for before, piece in zip(full, sized, strict=True):
        dropped = before.plan.frames - piece.plan.frames
        if dropped:
            dropped_frames[piece.part.where] = dropped
        if dropped or piece.plan.limited or piece.plan.cost != before.plan.cost:
            scaled[piece.part.where] = piece.plan.cost.size
    return Adjustments(scaled, dropped_frames)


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

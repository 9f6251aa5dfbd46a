"""Fetches a request's media parts, and plans their items from headers. It runs on the event loop.

Cancelling it closes its downloads and drops its queued pool jobs. So does a failure of any part.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from msgspec.structs import replace

import media
from engine._api.settings import Settings, media_policy
from engine._inputs.chat.parts import Part
from engine._inputs.media.options import MediaOptions
from engine._inputs.media.pages import PageCounter, naming_page
from engine._inputs.media.plan import PlannedItem, PlannedPart
from engine._inputs.media.processor import MediaProcessor
from engine._runtime.documents import DocumentReader
from engine._runtime.media_errors import naming_part
from engine._runtime.memory import Hold
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.siblings import Siblings, current_siblings
from engine._runtime.stage_timer import in_stage
from engine._runtime.task_map import map_concurrently

_downloads: ContextVar[dict[str, bytes] | None] = ContextVar("foveal_downloads", default=None)


class MediaFetcher:
    """Takes media parts to planned items, without decoding any of them."""

    def __init__(
        self,
        processor: MediaProcessor,
        documents: DocumentReader,
        settings: Settings,
        pools: Pools,
        metrics: Metrics,
    ) -> None:
        self._processor = processor
        self._documents = documents
        self._settings = settings
        self._pools = pools
        self._metrics = metrics
        self._loader = media.Loader(media_policy(settings), pools.io, pools.cpu)
        self._max_fetches_per_request = max(1, settings.max_downloads // 4)

    async def fetch(
        self, parts: Sequence[Part], options: MediaOptions, files: Hold, allow_pages: bool
    ) -> list[PlannedPart]:
        """Fetch and plan the parts together, and add their files' bytes to `files`.

        Each part is planned as soon as it arrives, so a bad one need not wait for a slow one.
        Without `allow_pages`, a document may choose one page only.
        """
        pages = PageCounter(parts, self._settings, allow_several=allow_pages)
        max_frame_fetches = max(1, self._max_fetches_per_request // len(parts))
        siblings = current_siblings.get()

        async def fetch_part(index: int) -> PlannedPart:
            part = parts[index]
            if siblings and index < siblings.num_shared_parts:
                work = self._fetch_shared(siblings, index, part, options, pages, max_frame_fetches)
            else:
                work = self._fetch_and_plan(part, options, files, pages, max_frame_fetches)
            return await naming_part(part, work)

        own_files = [index for index, part in enumerate(parts) if not part.is_sound_track]
        fetched = iter(await map_concurrently(fetch_part, own_files, self._max_fetches_per_request))
        planned: list[PlannedPart] = []
        for part in parts:
            if part.is_sound_track:  # It is in the file of the video before it.
                [video] = planned[-1].items
                item = await naming_part(part, self._plan(part, video.source, options))
                planned.append(PlannedPart(part, None, [item]))
            else:
                planned.append(next(fetched))
        return planned

    async def scale(
        self, items: Sequence[PlannedItem], options: MediaOptions, max_embeddings: int
    ) -> list[PlannedItem]:
        """Return the items, with each scalable one planned again for at most `max_embeddings`."""

        async def scale_item(item: PlannedItem) -> PlannedItem:
            if not item.plan.scalable:
                return item
            work = self._plan(item.part, item.source, options, max_embeddings)
            return await naming_part(item.part, work)

        return await map_concurrently(scale_item, items, self._pools.num_media_workers)

    async def _fetch_shared(
        self,
        siblings: Siblings,
        index: int,
        part: Part,
        options: MediaOptions,
        pages: PageCounter,
        max_frame_fetches: int,
    ) -> PlannedPart:
        """Return a part that all inputs of a call have. Only the first of them fetches it."""
        async with siblings.part_locks[index]:
            planned = siblings.planned_parts.get(index)
            if planned is None:
                pages_alone = PageCounter([part], self._settings, allow_several=True)
                planned = await self._fetch_and_plan(
                    part, options, siblings.memory, pages_alone, max_frame_fetches
                )
                siblings.planned_parts[index] = planned
        # Whichever input fetched a document, each counts the pages against its own limit.
        if planned.document:
            pages.add(planned.document)
        return planned

    async def _fetch_and_plan(
        self,
        part: Part,
        options: MediaOptions,
        files: Hold,
        pages: PageCounter,
        max_frame_fetches: int,
    ) -> PlannedPart:
        source = await self._read_part(part, files, max_frame_fetches)
        with in_stage("preprocess"):
            document = await self._documents.open(part, source, options.salt)
        if document is None:
            return PlannedPart(part, None, [await self._plan(part, source, options)])

        pages.add(document)
        items = []
        for number in document.chosen_pages:
            items.append(await self._plan(part, document.page(number), options))
        if len(items) > 1:
            # Scaled to fit, all pages would be too small to read. The caller can choose fewer.
            items = [replace(item, plan=replace(item.plan, scalable=False)) for item in items]
        return PlannedPart(part, document, items)

    async def _read_part(self, part: Part, files: Hold, max_frame_fetches: int) -> object:
        """Return the part's file, or for a list of frames, those of each frame."""
        frames = part.frames()
        if not frames:
            return await self._read(part, files)

        async def read_frame(frame: Part) -> object:
            return await naming_part(frame, self._read(frame, files))

        return await map_concurrently(read_frame, frames, max_frame_fetches)

    async def _read(self, part: Part, files: Hold) -> object:
        """Return the bytes of the part's source, or a large local video as a `LocalFile`.

        A decoded object is returned as it is.
        """
        source = part.source
        if isinstance(source, bytearray | memoryview):
            files.add(memoryview(source).nbytes)
            source = bytes(source)
        elif isinstance(source, str) and source.startswith("data:;"):
            files.add(len(source))  # This URI is our copy of the bare base64 that the caller gave.
        if not isinstance(source, str | bytes | Path):
            return source
        with self._metrics.time_media_stage("fetch"), in_stage("fetch"):
            if isinstance(source, str) and _is_url(source):
                return await self._download(source, files)
            if part.modality == "video" and not part.embedded:
                return await self._loader.open(source, files.add)
            return await self._loader.read(source, files.add)

    async def _download(self, url: str, files: Hold) -> bytes:
        downloads = _downloads.get()
        if downloads is None:
            return await self._loader.read(url, files.add)
        if url not in downloads:
            downloads[url] = await self._loader.read(url, files.add)
        return downloads[url]

    async def _plan(
        self, part: Part, source: object, options: MediaOptions, max_embeddings: float = math.inf
    ) -> PlannedItem:
        with self._metrics.time_media_stage("inspect"), in_stage("preprocess"), naming_page(source):
            plan = await self._pools.cpu.run(
                self._processor.plan, part, source, options, max_embeddings
            )
        return PlannedItem(part, source, plan)


def is_remote(part: Part) -> bool:
    """Return whether the part, or any of its frames, has to be downloaded."""
    return any(_is_url(frame.source) for frame in part.frames() or [part])


def _is_url(source: object) -> bool:
    return isinstance(source, str) and source[:80].lstrip().lower().startswith(("http:", "https:"))


@contextmanager
def keeping_downloads() -> Iterator[None]:
    """Download each URL only once within the block. Its first fetch's hold must last as long."""
    token = _downloads.set({})
    try:
        yield
    finally:
        _downloads.reset(token)

"""Finds the pages of a request's PDFs and TIFFs, and has those of PDFs drawn."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import anyio
from cachetools import LRUCache
from numpy.typing import NDArray

import media
from engine._inputs.chat import Part
from engine._inputs.media_processor import MediaItem, MediaPlan
from engine._inputs.page_ranges import chosen
from engine._inputs.pages import Document, Page
from engine._runtime.jobs import HeldJobs
from engine._runtime.memory import Hold
from engine._runtime.pools import Pools

T = TypeVar("T")
_USUAL = 96 << 20  # by which PDFium may grow at first: enough for a colour scan at 300 dpi
_TIFF = (b"II", b"MM")  # other pictures are spared a trip to the pool
_KNOWN_BYTES = 4 << 20  # of the sizes of pages, so that a later request need not ask PDFium again


class _NeedsMore(Exception):
    pass


class Documents:
    """Owned by the event loop."""

    def __init__(self, pools: Pools, jobs: HeldJobs, capacity: int) -> None:
        self._pools, self._jobs = pools, jobs
        self._turns = anyio.Semaphore(pools.pdf_workers)
        self._most = capacity // 3
        self._sizes = LRUCache[str, NDArray[Any]](_KNOWN_BYTES, lambda sizes: sizes.nbytes + 500)

    async def open(self, part: Part, source: object, salt: str | None) -> Document | None:
        """None if it is one picture, or no picture."""
        if part.modality != "image" or part.embedded:
            return None
        data, run = source if isinstance(source, bytes) else b"", self._pools.cpu.run
        if media.is_pdf(data):
            digest = await run(media.content_hash, (salt, data))
            if (sizes := self._sizes.get(digest)) is None:
                sizes = await self.in_turn(partial(self._probe, data, digest))
            numbers, points = chosen(part.pages, len(sizes)), sizes
            return Document(len(sizes), numbers, lambda n: Page(data, digest, n, *points[n - 1]))
        if data.startswith(_TIFF) and (pages := await run(media.tiff_pages, data)):
            digest, numbers = await run(media.content_hash, data), chosen(part.pages, len(pages))
            return Document(len(pages), numbers, lambda n: Page(pages[n - 1], digest, n))
        chosen(part.pages, 1)  # a picture has no page 2
        return None

    async def in_turn(self, attempt: Callable[[int], Awaitable[T]]) -> T:
        """`attempt` reserves memory, with the bytes that it is given for PDFium, and uses it.

        The turn comes first, or the requests behind a slow page would hold the budget while they
        wait, and pictures would wait too. No header tells what a page takes, so if the usual
        amount is too little, the attempt must let go of its memory and is made again.
        """
        async with self._turns:
            memory = min(_USUAL, self._most)
            while True:  # it may have shared the work of another request's first attempt
                try:
                    return await attempt(memory)
                except _NeedsMore:
                    memory = self._most

    async def make(self, page: Page, plan: MediaPlan, memory: int, hold: Hold) -> MediaItem:
        """The process's bitmap is within the plan's scratch, which is needed only afterwards."""
        assert isinstance(page.file, bytes) and plan.drawn_at
        draw = partial(self._pools.renderer.render, page.file, page.number - 1, plan.drawn_at)
        bitmap = 4 * plan.drawn_at[0] * plan.drawn_at[1]

        def work() -> MediaItem:
            return plan.make(self._within(memory, partial(draw, memory=memory + bitmap)))

        return await self._jobs.run(work, hold, self._pools.pdf)

    async def _probe(self, data: bytes, digest: str, memory: int) -> NDArray[Any]:
        if (sizes := self._sizes.get(digest)) is None:  # or it came while this waited its turn
            probe = partial(self._pools.renderer.probe, data, memory=memory)
            with ExitStack() as held:
                hold = await self._jobs.reserve(memory, held)
                work = partial(self._within, memory, probe)
                sizes = self._sizes[digest] = await self._jobs.run(work, hold, self._pools.pdf)
        return sizes

    def _within(self, memory: int, call: Callable[[], T]) -> T:
        try:
            return call()
        except media.MediaTooLarge:
            if memory < self._most:
                raise _NeedsMore from None
            raise media.MediaError(
                f"reading the PDF takes more than {memory:,} bytes of memory "
                "(a third of media_memory_bytes)"
            ) from None

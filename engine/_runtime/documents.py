"""Finds the pages of PDFs and TIFFs, and has those of PDFs rendered. It runs on the event loop."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import anyio
from cachetools import LRUCache
from numpy.typing import NDArray

import media
from engine._inputs.chat.page_ranges import chosen
from engine._inputs.chat.parts import Part
from engine._inputs.media.pages import Document, DocumentPage
from engine._inputs.media.plan import MediaItem, MediaPlan
from engine._runtime.jobs import ReservedJobs
from engine._runtime.memory import Hold
from engine._runtime.pools import Pools
from engine._runtime.stage_timer import in_stage

T = TypeVar("T")

# PDFium may grow by this much at first, which is enough for a colour scan at 300 dpi.
_USUAL_PDFIUM_BYTES = 96 << 20
# An image that starts otherwise is no TIFF, and is spared a trip to the pool.
_TIFF_SIGNATURES = (b"II", b"MM")
# The sizes of pages are cached, so that a later request need not ask PDFium again.
_PAGE_SIZE_CACHE_BYTES = 4 << 20


class _PdfiumNeedsMore(Exception):
    """PDFium ran out of memory, and the attempt may be made again with more."""


class DocumentReader:
    """Opens documents, and shares the PDF processes out among requests."""

    def __init__(self, pools: Pools, jobs: ReservedJobs, memory_capacity: int) -> None:
        self._pools = pools
        self._jobs = jobs
        self._pdf_processes = anyio.Semaphore(pools.num_pdf_workers)
        self._max_pdfium_bytes = memory_capacity // 3
        self._page_sizes = LRUCache[str, NDArray[Any]](
            _PAGE_SIZE_CACHE_BYTES, getsizeof=lambda sizes: sizes.nbytes + 500
        )

    async def open(self, part: Part, source: object, salt: str | None) -> Document | None:
        """Return the part's document, or None if it is a single image or no image at all."""
        if part.modality != "image" or part.embedded:
            return None
        data = source if isinstance(source, bytes) else b""
        if media.is_pdf(data):
            return await self._open_pdf(part, data, salt)
        if data.startswith(_TIFF_SIGNATURES):
            tiff_pages = await self._pools.cpu.run(media.tiff_pages, data)
            if tiff_pages:
                return await self._open_tiff(part, data, tiff_pages)
        chosen(part.pages, 1)  # This raises if the part asks a single image for a second page.
        return None

    async def with_pdf_process(self, attempt: Callable[[int], Awaitable[T]]) -> T:
        """Wait for a PDF process, and call `attempt` with the bytes that PDFium may use.

        The attempt reserves its memory only then. Otherwise the requests behind a slow page would
        hold the budget while they wait, and images would wait too. No header tells what a page
        takes, so if the usual amount is too little, the attempt releases its memory and is made
        again with the largest.
        """
        with in_stage("queue"):
            await self._pdf_processes.acquire()
        try:
            pdfium_bytes = min(_USUAL_PDFIUM_BYTES, self._max_pdfium_bytes)
            # Even a later attempt can fail so, if it shares the work of another request's first.
            while True:
                try:
                    return await attempt(pdfium_bytes)
                except _PdfiumNeedsMore:
                    pdfium_bytes = self._max_pdfium_bytes
        finally:
            self._pdf_processes.release()

    async def render_page(
        self, page: DocumentPage, plan: MediaPlan, pdfium_bytes: int, hold: Hold
    ) -> MediaItem:
        """Render a PDF's page and preprocess it. Call this inside `with_pdf_process`."""
        assert isinstance(page.file, bytes)
        assert plan.render_size is not None
        width, height = plan.render_size
        # The process's bitmap is covered by the plan's scratch, which is needed only afterwards.
        bitmap_bytes = 4 * width * height
        render = partial(
            self._pools.renderer.render,
            page.file,
            page.number - 1,
            plan.render_size,
            memory=pdfium_bytes + bitmap_bytes,
        )

        def render_and_preprocess() -> MediaItem:
            return plan.make(self._call_pdfium(render, pdfium_bytes))

        return await self._jobs.run(render_and_preprocess, hold, self._pools.pdf)

    async def _open_pdf(self, part: Part, data: bytes, salt: str | None) -> Document:
        file_hash = await self._pools.cpu.run(media.content_hash, (salt, data))
        sizes = self._page_sizes.get(file_hash)
        if sizes is None:
            sizes = await self.with_pdf_process(partial(self._read_page_sizes, data, file_hash))

        def page(number: int) -> DocumentPage:
            width, height = sizes[number - 1]
            return DocumentPage(data, file_hash, number, width=width, height=height)

        return Document(len(sizes), chosen(part.pages, len(sizes)), page)

    async def _open_tiff(self, part: Part, data: bytes, pages: list[media.TiffPage]) -> Document:
        file_hash = await self._pools.cpu.run(media.content_hash, data)

        def page(number: int) -> DocumentPage:
            return DocumentPage(pages[number - 1], file_hash, number)

        return Document(len(pages), chosen(part.pages, len(pages)), page)

    async def _read_page_sizes(
        self, data: bytes, file_hash: str, pdfium_bytes: int
    ) -> NDArray[Any]:
        sizes = self._page_sizes.get(file_hash)
        if sizes is not None:  # Another request read them while this one waited for a process.
            return sizes
        probe = partial(self._pools.renderer.probe, data, memory=pdfium_bytes)
        with ExitStack() as scratch:
            hold = await self._jobs.reserve(pdfium_bytes, scratch)
            work = partial(self._call_pdfium, probe, pdfium_bytes)
            sizes = await self._jobs.run(work, hold, self._pools.pdf)
            self._page_sizes[file_hash] = sizes
        return sizes

    def _call_pdfium(self, call: Callable[[], T], pdfium_bytes: int) -> T:
        """Make the call in a PDF worker, and say whether more memory could still be had for it."""
        try:
            return call()
        except media.MediaTooLarge:
            if pdfium_bytes < self._max_pdfium_bytes:
                raise _PdfiumNeedsMore from None
            raise media.MediaError(
                f"reading the PDF takes more than {pdfium_bytes:,} bytes of memory "
                "(a third of media_memory_bytes)"
            ) from None

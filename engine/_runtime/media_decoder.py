"""Reserves memory for a request's planned items, and has them decoded. It runs on the event loop.

Requests that want the same item share one decode, which is cancelled only when all of them have
left. A worker cannot be interrupted at once, so its memory stays reserved until it has stopped.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

from engine._inputs.media.pages import DocumentPage, naming_page
from engine._inputs.media.plan import MediaItem, PlannedItem
from engine._runtime.documents import DocumentReader
from engine._runtime.jobs import ReservedJobs
from engine._runtime.media_errors import naming_part
from engine._runtime.memory import Hold, MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.shared_cache import SharedCache
from engine._runtime.stage_timer import in_stage
from engine._runtime.task_map import map_concurrently


class MediaDecoder:
    """Takes planned items to preprocessed ones, through the cache of preprocessed media."""

    def __init__(
        self,
        *,
        cache: SharedCache[MediaItem],
        documents: DocumentReader,
        jobs: ReservedJobs,
        memory: MemoryBudget,
        pools: Pools,
        metrics: Metrics,
    ) -> None:
        self._cache = cache
        self._documents = documents
        self._jobs = jobs
        self._memory = memory
        self._pools = pools
        self._metrics = metrics

    async def decode(
        self, items: Sequence[PlannedItem], text_bytes: int, reservations: ExitStack
    ) -> list[MediaItem]:
        """Return the decoded items. Their memory, and `text_bytes` more, joins `reservations`."""
        page_hashes = {item.plan.item_hash for item in items if item.plan.render_size}
        cached_pages = {
            page_hash: self._cache.values[page_hash]
            for page_hash in page_hashes
            if page_hash in self._cache.values
        }
        attempt = partial(self._reserve_and_decode, items, cached_pages, text_bytes, reservations)
        if len(cached_pages) == len(page_hashes):
            # No page has to be rendered, so the request does not wait for a PDF process.
            return await attempt(pdfium_bytes=0)
        return await self._documents.with_pdf_process(attempt)

    async def _reserve_and_decode(
        self,
        items: Sequence[PlannedItem],
        cached_pages: Mapping[str, MediaItem],
        text_bytes: int,
        reservations: ExitStack,
        pdfium_bytes: int,
    ) -> list[MediaItem]:
        """Reserve for all items in one go, as item by item two requests could wait for each other.

        On any failure or cancellation, the reservation is released before this returns.
        """
        kept_bytes = text_bytes + sum(item.plan.cost.bytes for item in items)
        scratch_sizes = sorted((item.plan.scratch_bytes for item in items), reverse=True)
        # A request that renders pages has the right to one PDF process only.
        concurrency = 1 if pdfium_bytes else self._concurrency(scratch_sizes, kept_bytes)
        scratch_bytes = sum(scratch_sizes[:concurrency]) + pdfium_bytes

        with ExitStack() as attempt:
            hold = await self._jobs.reserve(kept_bytes + scratch_bytes, attempt)

            async def decode_item(item: PlannedItem) -> MediaItem:
                make = partial(self._make, item, cached_pages, hold, pdfium_bytes)
                return await naming_part(item.part, self._cache.get(item.plan.item_hash, make))

            with in_stage("preprocess"):
                decoded = await map_concurrently(decode_item, items, concurrency)
            hold.resize(kept_bytes)
            reservations.push(attempt.pop_all())
        return decoded

    def _concurrency(self, scratch_sizes: list[int], kept_bytes: int) -> int:
        """Return how many items to decode at once, given their scratch from largest to smallest.

        It is one for each worker, as far as their scratch fits a quarter of the memory budget.
        """
        limit = min(self._memory.capacity // 4, self._memory.max_reservable() - kept_bytes)
        totals = accumulate(scratch_sizes[: self._pools.num_media_workers])
        return max(1, sum(1 for total in totals if total <= limit))

    async def _make(
        self,
        item: PlannedItem,
        cached_pages: Mapping[str, MediaItem],
        hold: Hold,
        pdfium_bytes: int,
    ) -> MediaItem:
        """Make an item that the cache lacks."""
        plan = item.plan
        if plan.item_hash in cached_pages:  # The cache has evicted it since `decode` looked.
            return cached_pages[plan.item_hash]
        with self._metrics.time_media_stage("preprocess"), naming_page(item.source):
            if plan.render_size:
                assert isinstance(item.source, DocumentPage)
                return await self._documents.render_page(item.source, plan, pdfium_bytes, hold)
            return await self._jobs.run(plan.make, hold, self._pools.cpu)

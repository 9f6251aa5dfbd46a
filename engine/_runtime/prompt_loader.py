"""Takes a validated request to its rendered text and its decoded media. It runs on the event loop.

The stages, in order:

1. Render the prompt with one placeholder for each media part (text pool).
2. Fetch each part, and plan it from its header, which gives its tokens and bytes (media pool).
3. If a document has several pages, render again with a placeholder for each (text pool).
4. Fit each message's media to the context, by planning smaller sizes (media pool).
5. Reserve the memory for all items, and decode them (media and PDF pools).

`input_processor.py` then tokenises the result. Nothing is decoded until the prompt is known to be
able to fit.

A cancellation may arrive at any `await` here. The fetched files are given back as `_load_media`
unwinds. The decoded items belong to the request's `reservations`, which ending the request closes.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice

import msgspec

from engine._api.preprocessed import RawPrompt
from engine._api.results import Adjustments
from engine._inputs.chat.parts import Part
from engine._inputs.length.text_meter import NeedsMemory
from engine._inputs.length.token_budget import TokenBudget
from engine._inputs.length.truncation import Truncation
from engine._inputs.media.fitting import MessageMedia, group_by_message, scaling_adjustments
from engine._inputs.media.options import MediaOptions, MediaOptionsReader
from engine._inputs.media.pages import Document, check_documents_fit
from engine._inputs.media.plan import MediaItem, PlannedPart, count_embeddings
from engine._inputs.prompts import PromptRenderer
from engine._inputs.request import ValidatedRequest
from engine._inputs.tokenization import RenderedPrompt
from engine._runtime.jobs import ReservedJobs
from engine._runtime.media_decoder import MediaDecoder
from engine._runtime.media_fetcher import MediaFetcher, is_remote
from engine._runtime.memory import MemoryBudget
from engine._runtime.siblings import current_window_cache
from media import Pool


class LoadedMedia(msgspec.Struct, frozen=True):
    """The decoded media of one prompt."""

    items_by_part: list[list[MediaItem]]  # A part has one item, or one for each page it chose.
    page_counts: list[int | None]  # For each part, it counts the file's pages if it is a document.
    adjustments: Adjustments = Adjustments()

    @property
    def items(self) -> list[MediaItem]:
        """Return every item, in the prompt's order."""
        return [item for items in self.items_by_part for item in items]


class _Rendering(msgspec.Struct, frozen=True):
    """What the rendering stage returns."""

    prompt: RenderedPrompt
    media_options: MediaOptions
    text_bytes: int  # A long text reserved these, and tokenising it again will need them too.


class PromptLoader:
    """Runs the stages for one request, each in its own pool."""

    def __init__(
        self,
        *,
        renderer: PromptRenderer,
        media_options: MediaOptionsReader,
        fetcher: MediaFetcher,
        decoder: MediaDecoder,
        jobs: ReservedJobs,
        memory: MemoryBudget,
        text_pool: Pool,
    ) -> None:
        self._renderer = renderer
        self._media_options = media_options
        self._fetcher = fetcher
        self._decoder = decoder
        self._jobs = jobs
        self._memory = memory
        self._text_pool = text_pool

    async def load(
        self, request: ValidatedRequest, truncation: Truncation, reservations: ExitStack
    ) -> tuple[RenderedPrompt, LoadedMedia]:
        """Return the rendered prompt and its media. Closing `reservations` frees their memory."""
        rendering = await self._render(request, truncation)
        parts = rendering.prompt.parts
        if not parts:
            return rendering.prompt, LoadedMedia([], [])
        load_media = partial(self._load_media, request, rendering, reservations)
        if any(is_remote(part) for part in parts):  # Another attempt would download them again.
            return await load_media()
        return await self._memory.retry_while_full(load_media)

    async def load_part(
        self, part: Part, options: MediaOptions, budget: TokenBudget, reservations: ExitStack
    ) -> MediaItem:
        """Return the item of one part that stands in no prompt, at the size that it asks for."""
        options = msgspec.structs.replace(options, fixed_size=[part.modality])

        async def load_media() -> MediaItem:
            with self._memory.hold_input() as files:
                planned = await self._fetcher.fetch([part], options, files, allow_pages=False)
                messages = group_by_message(planned[0].items, budget.max_model_len, {})
                loaded = await self._fit_and_decode(
                    planned, messages, options, budget, text_bytes=0, reservations=reservations
                )
            [item] = loaded.items
            return item

        if is_remote(part):
            return await load_media()
        return await self._memory.retry_while_full(load_media)

    async def _load_media(
        self, request: ValidatedRequest, rendering: _Rendering, reservations: ExitStack
    ) -> tuple[RenderedPrompt, LoadedMedia]:
        """Run stages 2 to 5. The fetched files count against the memory budget until they end."""
        prompt = rendering.prompt
        options = rendering.media_options
        truncation = prompt.truncation
        budget = truncation.media_budget(prompt.num_text_tokens)
        is_chat = not isinstance(request.prompt, RawPrompt)

        with self._memory.hold_input() as files:
            planned = await self._fetcher.fetch(prompt.parts, options, files, allow_pages=is_chat)
            items = [item for part in planned for item in part.items]
            messages = group_by_message(items, budget.max_model_len, prompt.message_tokens)

            if len(items) > len(planned):
                # A document that cannot fit is refused before the template is given its pages.
                fixed_items = [item for item in items if not item.plan.scalable]
                check_documents_fit(_documents(planned), budget, count_embeddings(fixed_items))
                # The template writes the pages, so they are just what so many images would be.
                items_per_part = [len(part.items) for part in planned]
                with_pages = await self._render(request, truncation, items_per_part)
                prompt = with_pages.prompt
                budget = truncation.media_budget(prompt.num_text_tokens)

            loaded = await self._fit_and_decode(
                planned, messages, options, budget, rendering.text_bytes, reservations
            )
        return prompt, loaded

    async def _render(
        self,
        request: ValidatedRequest,
        truncation: Truncation,
        items_per_part: list[int] | None = None,
    ) -> _Rendering:
        """Render the prompt. A long text is first measured, and rendered once it has its memory."""
        cache = current_window_cache()

        def render(reserved_bytes: int) -> _Rendering:
            options = self._media_options.read(
                request.mm_processor_kwargs,
                request.media_io_kwargs,
                request.salt,
                request.tower_key,
            )
            prompt = self._renderer.render(
                request, truncation, items_per_part, reserved_bytes, cache
            )
            return _Rendering(prompt, options, reserved_bytes)

        try:
            return await self._text_pool.run(render, 0)
        except NeedsMemory as need:
            text_bytes = need.size
        with ExitStack() as scratch:
            reserve = partial(self._jobs.reserve, text_bytes, scratch)
            hold = await self._memory.retry_while_full(reserve)
            return await self._jobs.run(partial(render, text_bytes), hold, self._text_pool)

    async def _fit_and_decode(
        self,
        planned: list[PlannedPart],
        messages: list[MessageMedia],
        options: MediaOptions,
        budget: TokenBudget,
        text_bytes: int,
        reservations: ExitStack,
    ) -> LoadedMedia:
        """Run stages 4 and 5, and once more if decoding shows that a message is still too large."""
        documents = _documents(planned)
        await self._fit(messages, options, budget, documents)
        with ExitStack() as decoded_memory:
            items = await self._decode(messages, text_bytes, decoded_memory)
            if not all(message.is_final for message in messages):
                # The first items go before the second reservation, or it could wait for itself.
                del items
                decoded_memory.close()
                await self._fit(messages, options, budget, documents)
                items = await self._decode(messages, text_bytes, decoded_memory)
                assert all(message.is_final for message in messages)
            check_documents_fit(documents, budget, sum(item.num_tokens for item in items))
            reservations.push(decoded_memory.pop_all())

        remaining = iter(items)
        return LoadedMedia(
            items_by_part=[list(islice(remaining, len(part.items))) for part in planned],
            page_counts=[part.document.num_pages if part.document else None for part in planned],
            adjustments=scaling_adjustments(messages),
        )

    async def _fit(
        self,
        messages: list[MessageMedia],
        options: MediaOptions,
        budget: TokenBudget,
        documents: Sequence[tuple[Part, Document]],
    ) -> None:
        """Scale each message's media to its own budget, and raise if the prompt cannot fit."""
        for message in messages:
            max_tokens = message.max_tokens_per_item()
            if max_tokens is not None:
                message.fitted = await self._fetcher.scale(message.full_size, options, max_tokens)
        min_tokens = sum(message.min_tokens() for message in messages)
        check_documents_fit(documents, budget, min_tokens)
        budget.check(min_tokens)

    async def _decode(
        self, messages: list[MessageMedia], text_bytes: int, reservations: ExitStack
    ) -> list[MediaItem]:
        """Decode the fitted items, and let each message see whether its size is final."""
        fitted = [item for message in messages for item in message.fitted]
        items = await self._decoder.decode(fitted, text_bytes, reservations)
        remaining = iter(items)
        for message in messages:
            message.review(list(islice(remaining, len(message.fitted))))
        return items


def _documents(planned: list[PlannedPart]) -> list[tuple[Part, Document]]:
    return [(part.part, part.document) for part in planned if part.document]

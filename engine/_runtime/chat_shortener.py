"""Loads a chat that may lose its oldest media and turns. It runs on the event loop.

Only the newest turns are tokenised and only the newest media is fetched, as far as they could fit.
Those estimates choose a cut, and what is left is then loaded as any chat is. The estimates err on
the low side, so that a chat which fits loses nothing. One that does not fit is cut deeper.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from engine._api.errors import ContextLengthError, InvalidRequestError
from engine._api.settings import Settings
from engine._inputs.chat.parts import PartReader
from engine._inputs.chat.unknown_keys import UnknownKeys
from engine._inputs.length.chat_cuts import ChatSizes, Cut, MediaSize, images_to_drop
from engine._inputs.length.chat_turns import ChatTurns, MediaPlace, ShortChat
from engine._inputs.length.truncation import Truncation
from engine._inputs.media.fitting import MessageBudget
from engine._inputs.media.limits import check_media_limits
from engine._inputs.media.options import MediaOptions, MediaOptionsReader
from engine._inputs.media.plan import count_embeddings
from engine._inputs.request import ValidatedRequest
from engine._inputs.tokenization import RenderedPrompt
from engine._models.chat_formats import ChatFormat
from engine._models.loader import Model
from engine._runtime.media_fetcher import MediaFetcher, is_remote, keeping_downloads
from engine._runtime.memory import Hold, MemoryBudget
from engine._runtime.prompt_loader import LoadedMedia, PromptLoader
from engine._runtime.task_map import map_concurrently
from media import Pool, check_cancelled

_SAMPLE_CHAT = tuple({"role": role, "content": "a"} for role in ("user", "assistant", "user"))
_MIN_SHARE_OF_TOOLS = 0.6  # Some templates write tools more briefly than Python prints them.
_PARTS_PER_ROUND = 8

_Measure = Callable[[MediaPlace], Awaitable[MediaSize | None]]


class ChatShortener:
    """Stands in front of a `PromptLoader`, for `truncation="auto"` and `keep_last_images`."""

    def __init__(
        self,
        *,
        loader: PromptLoader,
        fetcher: MediaFetcher,
        media_options: MediaOptionsReader,
        model: Model,
        settings: Settings,
        memory: MemoryBudget,
        text_pool: Pool,
    ) -> None:
        self._loader = loader
        self._fetcher = fetcher
        self._media_options = media_options
        self._model = model
        self._settings = settings
        self._memory = memory
        self._text_pool = text_pool
        self._chat_format_of = model.chat_format
        self._template_tokens = WeakKeyDictionary[ChatFormat, int]()

    async def load(
        self, request: ValidatedRequest, truncation: Truncation, reservations: ExitStack
    ) -> tuple[RenderedPrompt, LoadedMedia]:
        """Do as `PromptLoader.load` does, for what is left of the chat."""
        may_shorten = request.truncation == "auto" or request.keep_last_images is not None
        if not may_shorten or not isinstance(request.prompt, list | tuple) or not request.prompt:
            return await self._loader.load(request, truncation, reservations)
        turns = await self._text_pool.run(ChatTurns, request.prompt)
        old_images = await self._text_pool.run(_old_images, turns, request.keep_last_images)
        if request.truncation != "auto":
            short = await self._text_pool.run(turns.shortened, Cut(), old_images)
            return await self._load(request, short, truncation, reservations)

        with self._memory.hold_input() as downloads, keeping_downloads():
            sizes = await self._measure(request, turns, old_images, truncation, downloads)
            cut = sizes.cut(least=Cut())
            while True:
                short = await self._text_pool.run(turns.shortened, cut, old_images)
                deeper_cut = sizes.deeper_than(cut)
                if deeper_cut is None:
                    return await self._load(request, short, truncation, reservations)
                with ExitStack() as attempt, suppress(ContextLengthError):
                    prompt, loaded = await self._load(request, short, truncation, attempt)
                    if _most_tokens(prompt, loaded) <= truncation.budget.max_prompt_tokens:
                        reservations.push(attempt.pop_all())
                        return prompt, loaded
                    del prompt, loaded
                cut = deeper_cut

    async def _load(
        self,
        request: ValidatedRequest,
        short: ShortChat,
        truncation: Truncation,
        reservations: ExitStack,
    ) -> tuple[RenderedPrompt, LoadedMedia]:
        """Load the short chat, and name each place in it as it is in the caller's."""
        original = short.original_path
        try:
            prompt, loaded = await self._loader.load(
                replace(request, prompt=short.messages), truncation, reservations
            )
        except InvalidRequestError as error:
            raise error.with_param(error.param and original(error.param)) from None
        scaled_media = loaded.adjustments.scaled_media.items()
        dropped_frames = loaded.adjustments.dropped_frames.items()
        adjustments = replace(
            loaded.adjustments,
            scaled_media={original(path): size for path, size in scaled_media},
            dropped_frames={original(path): count for path, count in dropped_frames},
            dropped_input=tuple(short.dropped),
        )
        prompt = replace(prompt, ignored_fields=tuple(map(original, prompt.ignored_fields)))
        return prompt, replace(loaded, adjustments=adjustments)

    async def _measure(
        self,
        request: ValidatedRequest,
        turns: ChatTurns,
        old_images: Sequence[MediaPlace],
        truncation: Truncation,
        downloads: Hold,
    ) -> ChatSizes:
        budget = truncation.budget
        options = await self._text_pool.run(
            self._media_options.read,
            request.mm_processor_kwargs,
            request.media_io_kwargs,
            request.salt,
        )
        skipped = {place.where for place in old_images}

        async def measure(place: MediaPlace) -> MediaSize | None:
            turn = turns.turn_of(place)
            if place.where in skipped:
                return MediaSize(turn, num_tokens=0, modalities=())
            with suppress(InvalidRequestError):
                return await self._measure_part(
                    place, turn, options, budget.max_model_len, downloads
                )
            return None

        limit = budget.max_prompt_tokens
        system_media = await self._measure_newest(turns.system_media, turns, measure, limit)
        system_tokens, turn_tokens = await self._text_pool.run(
            self._count_text,
            turns,
            request.tools,
            await self._count_template_tokens(request, truncation),
            limit,
        )
        room = limit - system_tokens - sum(size.num_tokens for size in system_media)
        max_items: dict[str | None, int] = {None: self._settings.max_media_items}
        max_items.update(self._settings.limit_mm_per_prompt.items())
        for size in system_media:
            for modality in max_items:
                max_items[modality] -= size.count_items(modality)
        return ChatSizes(
            room=room,
            num_turns=turns.num_turns,
            turn_tokens=turn_tokens,
            num_media=len(turns.media),
            num_safe_media=sum(
                turns.turn_of(place) == turns.num_turns - 1 for place in turns.media
            ),
            media=await self._measure_newest(turns.media, turns, measure, room),
            max_items=max_items,
        )

    async def _count_template_tokens(
        self, request: ValidatedRequest, truncation: Truncation
    ) -> int:
        """Return how many tokens the chat template writes around a message."""
        chat_format = self._chat_format_of(request.adapter)
        if chat_format not in self._template_tokens:
            counting = replace(truncation, budget=replace(truncation.budget, count_only=True))
            lengths = []
            for chat in (_SAMPLE_CHAT[:1], _SAMPLE_CHAT):
                sample = replace(request, prompt=chat, tools=None, chat_template_kwargs=None)
                prompt, _ = await self._loader.load(sample, counting, ExitStack())
                lengths.append(prompt.num_text_tokens)
            self._template_tokens[chat_format] = max(1, (lengths[1] - lengths[0]) // 2 - 1)
        return self._template_tokens[chat_format]

    def _count_text(
        self, turns: ChatTurns, tools: object, template_tokens: int, limit: int
    ) -> tuple[int, list[int]]:
        """Return the tokens of the system prompt with the tools, and those of the newest turns."""

        def count(text: str) -> int:
            check_cancelled()
            tokenizer = self._model.tokenizer
            if tokenizer.least_tokens(len(text)) > limit:
                return limit + 1
            return len(tokenizer.encode(text, most=limit)) + template_tokens

        system_tokens = sum(map(count, turns.system_texts()))
        if tools:
            system_tokens += int(_MIN_SHARE_OF_TOOLS * count(str(tools)))
        turn_tokens = []
        total = system_tokens
        for turn in reversed(range(turns.num_turns)):
            turn_tokens.append(sum(map(count, turns.texts(turn))))
            total += turn_tokens[-1]
            if total > limit:
                break
        return system_tokens, turn_tokens

    async def _measure_newest(
        self, places: Sequence[MediaPlace], turns: ChatTurns, measure: _Measure, room: int
    ) -> list[MediaSize]:
        """Return the parts' sizes from the newest on, until they are sure not to fit.

        A part that cannot be read counts as much as the one after it. It may have been dropped long
        ago, and its URL may have expired since. If it is kept, loading it raises its error.
        """
        sizes: list[MediaSize] = []
        num_tokens = 0
        num_items = 0
        for end in range(len(places), 0, -_PARTS_PER_ROUND):
            newest = places[max(0, end - _PARTS_PER_ROUND) : end][::-1]
            measured = await map_concurrently(measure, newest, _PARTS_PER_ROUND)
            for place, size in zip(newest, measured, strict=True):
                like_next = sizes[-1] if sizes else MediaSize(0, 0, modalities=("image",))
                sizes.append(size or like_next._replace(turn=turns.turn_of(place)))
                num_tokens += sizes[-1].num_tokens
                num_items += sizes[-1].count_items()
            is_past_last_turn = sizes[-1].turn < turns.num_turns - 1
            if num_items > self._settings.max_media_items or (
                num_tokens > room and is_past_last_turn
            ):
                break
        return sizes

    async def _measure_part(
        self, place: MediaPlace, turn: int, options: MediaOptions, context: int, downloads: Hold
    ) -> MediaSize:
        reader = PartReader(UnknownKeys(), options.use_audio_in_video)
        # A video may be followed by its sound track.
        parts = await self._text_pool.run(reader.read, place.raw_part, place.where)
        named_modalities = [(part.modality, part.where) for part in parts]
        check_media_limits(named_modalities, self._model, self._settings)
        fetch = partial(self._fetcher.fetch, parts, options, allow_pages=True)
        if is_remote(parts[0]):
            planned_parts = await fetch(files=downloads)
        else:
            with self._memory.hold_input() as files:
                planned_parts = await fetch(files=files)
        items = [item for planned in planned_parts for item in planned.items]
        num_tokens = count_embeddings(items)
        message_budget = MessageBudget(context, num_text_tokens=0)
        if items[0].plan.scalable and message_budget.must_scale(num_tokens):
            num_tokens = context // 2  # It is scaled down to between a half and three quarters.
        return MediaSize(turn, num_tokens, tuple(item.part.modality for item in items))


def _old_images(turns: ChatTurns, num_to_keep: int | None) -> list[MediaPlace]:
    """Return the images that `keep_last_images` drops, which are never those of the last turn."""
    if num_to_keep is None:
        return []
    images = [place for place in turns.media if place.is_image]
    oldest = images[: images_to_drop(len(images), num_to_keep)]
    return [place for place in oldest if turns.turn_of(place) < turns.num_turns - 1]


def _most_tokens(prompt: RenderedPrompt, loaded: LoadedMedia) -> int:
    """Bound the prompt's length. Text that has merged into one token may be parted by an item."""
    return prompt.num_text_tokens + sum(item.num_tokens + 1 for item in loaded.items)

"""Takes a caller's input to sequences for the scheduler, moving each stage to its pool."""

import logging
import random
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from anyio.abc import TaskGroup
from msgspec.structs import replace

from engine._api.encoded import Encoded, Structure
from engine._api.errors import InvalidRequestError, checked
from engine._api.params import SamplingParams, constraints, with_changes
from engine._api.preprocessed import Input, Preprocessed, RawPrompt
from engine._api.results import Adjustments, ModelInfo, Tokens
from engine._api.settings import Settings
from engine._grammars.compiler import GrammarCompiler
from engine._inputs.chat import Part, read_part
from engine._inputs.fitting import Room
from engine._inputs.keys import UnknownKeys
from engine._inputs.media_processor import MediaProcessor, Options, salt_of
from engine._inputs.prompts import Prompt, Prompts, RenderedPrompt, expect_no_template
from engine._inputs.shaping import Shaping
from engine._inputs.text_meter import NeedsMemory
from engine._models.loader import Model
from engine._models.long_text import WindowCache
from engine._outputs.replies import Replies
from engine._runtime.media_loader import Loaded, MediaLoader, Surroundings
from engine._runtime.memory import MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.scope import RequestScope, current_request, current_tenant
from engine._runtime.siblings import current_siblings
from engine._sampling.thought import Thinking
from engine._scheduler.sequence import Sequence, Span

_BYTES_A_LOGPROB = 1024  # About a third of that is taken by its object, and by its JSON.


class InputProcessor:
    """Runs on the loop. Text and grammars have pools of their own, which media cannot fill."""

    def __init__(
        self,
        model: Model,
        info: ModelInfo,
        settings: Settings,
        pools: Pools,
        tasks: TaskGroup,
        metrics: Metrics,
        budget: MemoryBudget,
    ) -> None:
        self._model = model
        self._context = info.max_model_len
        self._budget = budget
        self._most_scored = settings.media_memory_bytes // _BYTES_A_LOGPROB
        self._metrics = metrics
        formats = model.chat_formats.values()
        self._grammars = {
            ends: GrammarCompiler(model.tokenizer, info.vocab_size, ends)
            for ends in {each.eos_token_ids for each in formats}
        }
        self._thinking = {
            each: Thinking(each.marks.thought, model.tokenizer)
            for each in formats
            if each.marks.thought
        }
        self._processor = MediaProcessor(model, settings, info.max_image_tokens)
        self._prompts = Prompts(model, self._processor, settings, self._context)
        self._seeds = None if settings.seed is None else random.Random(settings.seed)
        self.loader = MediaLoader(self._processor, settings, pools, tasks, metrics, budget)
        self._text, self._cpu, self._grammar_pool = pools.text, pools.cpu, pools.grammar

    async def sequences(
        self, given: Input, params: SamplingParams, n: int, held: ExitStack
    ) -> list[Sequence]:
        """One for each of `n` choices. The media is loaded, hashed and held once for all."""
        if not self._model.pooling.has_head:
            raise InvalidRequestError("this model only embeds, as it has no lm_head")
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError("must be a SamplingParams", "params")
        seeded = params
        if self._seeds and params.seed is None:  # before the first wait, so in order of arrival
            seeded = with_changes(params, seed=self._seeds.getrandbits(62))
        replies = await self._replies(given, params)

        def make(prompt: Prompt, salt: object) -> list[Sequence]:
            return self._prompts.sequences(prompt, seeded, n, salt, replies)

        room = Room(self._context, 0, params.max_tokens)
        sequences = await self._sequences(given, room, held, make)
        scope = current_request.get() or RequestScope()
        scope.add(sequences, params, self._most_scored)
        if replies.grammar:
            adjustments = sequences[0].adjustments
            ignored = (*adjustments.ignored_fields, *replies.grammar.ignored)
            adjustments = replace(adjustments, ignored_fields=ignored)
            for sequence in sequences:
                sequence.adjustments = adjustments
        return sequences

    async def _replies(self, given: Input, params: SamplingParams) -> Replies:
        """Compile any grammar, unless an earlier prompt of the same request has done so."""
        scope = current_request.get() or RequestScope()
        chat_format = self._prompts.chat_format(given)
        earlier = scope.replies
        if earlier and earlier.params is params and earlier.chat_format is chat_format:
            return earlier
        grammar = None
        if constraints(params):
            salt = salt_of(_with_tenant(given))
            compiler = self._grammars[chat_format.eos_token_ids]
            grammar = await self._grammar_pool.run(compiler.compile, params, salt)
        thinking = self._thinking.get(chat_format)
        scope.replies = Replies(self._model, chat_format, thinking, params, grammar)
        return scope.replies

    async def without_reply(self, given: Input, held: ExitStack) -> Sequence:
        room = Room(self._context, least_reply=0)
        [sequence] = await self._sequences(given, room, held, self._prompts.alone)
        return sequence

    async def _sequences(
        self,
        given: Input,
        room: Room,
        held: ExitStack,
        make: Callable[[Prompt, object], list[Sequence]],
    ) -> list[Sequence]:
        if self._model.decoder is None:
            raise InvalidRequestError("this engine only encodes media (encode_only)")
        priority = checked(given.priority, int | None, "priority") or 0
        adjustments = Adjustments()
        adapters = self._model.adapters
        name = self._prompts.adapter_name(given)
        content = adapters.get(name or "")  # changes every key and value, and no embedding
        if isinstance(ready := given.prompt, Preprocessed):
            expect_no_template(given)
            salt = self._processor.options(_with_tenant(given)).salt
            prompt = await self._accept(ready, salt, Shaping.read(given, room), held)
            sequences = await self._text.run(make, prompt, (salt, content))
        else:
            rendered, loaded, salt = await self._load(given, held, room)
            adjustments = replace(loaded.adjustments, ignored_fields=rendered.ignored_fields)
            expand = partial(self._prompts.expand, rendered, loaded.all, _window_cache())
            sequences = await self._text.run(lambda: make(expand(), (salt, content)))
            self._report_scaling(adjustments)
        for sequence in sequences:
            sequence.adjustments = adjustments
            sequence.priority = priority
            sequence.adapter = [None, *adapters].index(name)
        return sequences

    async def _accept(
        self, ready: Preprocessed, salt: str | None, shaping: Shaping, held: ExitStack
    ) -> Prompt:
        accept = partial(self._prompts.accept, ready, salt, shaping)
        if not ready.media:
            return await self._text.run(accept)
        hold = await self.loader.jobs.reserve(_bytes_to_accept(ready), held)
        prompt = await self.loader.jobs.run(accept, hold, self._cpu)
        tensors = [t for span in prompt.spans if span.tile for t in span.tile.tensors.values()]
        kept = sum(tensor.nbytes for tensor in tensors)
        if kept <= hold.size:
            hold.resize(kept)
        else:  # they came as lists
            hold.release()
            await self.loader.jobs.reserve(kept, held)
        return prompt

    async def preprocess(self, given: Input, held: ExitStack) -> Preprocessed:
        rendered, loaded, _ = await self._load(given, held)
        pool = self._cpu if loaded.items else self._text
        result = await pool.run(self._prompts.export, rendered, loaded.all)
        changes = loaded.adjustments
        self._report_scaling(changes)
        return replace(
            result, scaled_media=changes.scaled_media, dropped_frames=changes.dropped_frames
        )

    async def tokenize(self, given: Input, max_tokens: int | None, held: ExitStack) -> Tokens:
        room = Room(self._context, max_tokens=max_tokens, counting=True)
        rendered, loaded, _ = await self._load(given, held, room)
        prompt = await self._text.run(self._prompts.expand, rendered, loaded.all)
        counts = [sum(item.tokens for item in items) for items in loaded.items]
        changes = loaded.adjustments
        return Tokens(
            token_ids=prompt.tokens,
            media_tokens=counts,
            page_counts=loaded.page_counts,
            scaled_media=changes.scaled_media,
            dropped_frames=changes.dropped_frames,
            ignored_fields=rendered.ignored_fields,
        )

    def _report_scaling(self, adjustments: Adjustments) -> None:
        if not adjustments.scaled_media:
            return
        self._metrics.observe_scaling(adjustments)
        notes = []
        for where, (width, height) in adjustments.scaled_media.items():
            dropped = adjustments.dropped_frames.get(where)
            frames = f" with {dropped} frames dropped" if dropped else ""
            notes.append(f"{where} to {width}x{height}{frames}")
        logging.getLogger("foveal").info("Scaled down to fit: %.500s", ", ".join(notes))

    def tokenizer_info(self) -> dict[str, Any]:
        family = self._model.family
        return {
            **family.tokenizer.special_tokens_map,
            "chat_template": family.hf_processor.chat_template,
            "model_max_length": self._context,
            "tokenizer_class": type(family.tokenizer).__name__,
        }

    async def detokenize(self, token_ids: object, held: ExitStack) -> str:
        return await self._text.run(self._prompts.text_of, token_ids)

    async def _load(
        self, given: Input, held: ExitStack, room: Room | None = None
    ) -> tuple[RenderedPrompt, Loaded, str | None]:
        given = _with_tenant(given)
        shaping = Shaping.read(given, room or Room(self._context))
        options, rendered, text_bytes = await self._render(given, shaping)
        if not rendered.parts:
            return rendered, Loaded([], []), options.salt
        shaping = rendered.shaping

        async def widen(places: list[int]) -> Room:
            """Through the template again, so that pages are just what so many images would be."""
            nonlocal rendered
            _, rendered, _ = await self._render(given, shaping, places)
            return shaping.room_beside(rendered.text_tokens)

        around = Surroundings(
            room=shaping.room_beside(rendered.text_tokens),
            message_tokens=rendered.message_tokens,
            text_bytes=text_bytes,
            widen=None if isinstance(given.prompt, RawPrompt) else widen,
        )
        loaded = await self.loader.load(rendered.parts, options, around, held)
        return rendered, loaded, options.salt

    async def _render(
        self, given: Input, shaping: Shaping, places: list[int] | None = None
    ) -> tuple[Options, RenderedPrompt, int]:
        """Return the request's media options, its prompt, and the bytes that its text needed.

        A long text is only measured at first, and is rendered once its memory is reserved.
        """
        cache = _window_cache()

        def render(reserved: int) -> tuple[Options, RenderedPrompt, int]:
            options = self._processor.options(given)
            return options, self._prompts.render(given, shaping, places, reserved, cache), reserved

        try:
            return await self._text.run(render, 0)
        except NeedsMemory as need:
            size = need.size
        with ExitStack() as scratch:
            hold = await self._budget.patiently(partial(self.loader.jobs.reserve, size, scratch))
            return await self.loader.jobs.run(partial(render, size), hold, self._text)

    async def encoding(self, given: Input, held: ExitStack) -> tuple[Sequence, Structure]:
        """A sequence that asks only for the embeddings of a content part, or of an image."""
        own = given.prompt
        keys = UnknownKeys()
        part = read_part(own, "item", keys) if isinstance(own, dict) else Part("image", own, "item")
        if part.embedded:
            raise InvalidRequestError("it is encoded already", "item")
        self._prompts.check_items([(part.modality, part.where)])
        # It is never scaled down, as the embeddings would not say so to those who use them.
        options = replace(self._processor.options(_with_tenant(given)), sized=[part.modality])
        around = Surroundings(Room(self._context))
        [item] = (await self.loader.load([part], options, around, held)).all
        spans = [Span(tile.mm_hash, list(range(tile.tokens)), tile) for tile in item.tiles]
        tiles = [(tile.tokens, tile.grid) for tile in item.tiles]
        structure = Structure(item.modality, self._model.fingerprint, item.text, tiles)
        adjustments = Adjustments(ignored_fields=keys.ignored)
        return Sequence([], spans, None, adjustments=adjustments), structure

    async def encoded(self, sequence: Sequence, structure: Structure) -> Encoded:
        pieces = [span.embeddings for span in sequence.spans if span.embeddings is not None]
        joined = await self._cpu.run(lambda: torch.cat([piece[:].cpu() for piece in pieces]))
        return Encoded(joined, structure.dump(), sequence.adjustments.ignored_fields)


def _with_tenant(given: Input) -> Input:
    return replace(given, tenant=current_tenant.get())


def _window_cache() -> WindowCache | None:
    siblings = current_siblings.get()
    return siblings.windows if siblings else None


def _bytes_to_accept(ready: Preprocessed) -> int:
    """A copy of each tensor, in float32 if it is narrower, and scratch to check the largest."""
    sizes = [0]
    with suppress(AttributeError, TypeError):  # `accept` says what is wrong with them
        for inputs in ready.media.values():
            sizes += [t.nbytes * max(1, 4 // t.itemsize) for t in inputs.tensors.values()]
    return sum(sizes) + 2 * max(sizes)

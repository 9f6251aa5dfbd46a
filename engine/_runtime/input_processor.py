"""Takes a caller's input to sequences for the scheduler, moving each stage to its pool."""

import logging
import random
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import torch
from anyio.abc import TaskGroup
from msgspec.structs import replace

from engine._api.encoded import Encoded, Structure
from engine._api.errors import InvalidRequestError, checked
from engine._api.params import SamplingParams, constraints
from engine._api.preprocessed import Input, Preprocessed, RawPrompt
from engine._api.results import ModelInfo, Tokens
from engine._api.settings import Settings
from engine._inputs.chat import Part, read_part
from engine._inputs.fitting import Room
from engine._inputs.media_processor import MediaProcessor, Options
from engine._inputs.prompts import Prompt, Prompts, RenderedPrompt, expect_no_template
from engine._inputs.shaping import Shaping
from engine._models.loader import Model
from engine._runtime.media_loader import Loaded, MediaLoader
from engine._runtime.memory import MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._sampling.grammar import Grammars
from engine._scheduler.sequence import Sequence, Span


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
        self._grammars = Grammars(model.tokenizer, model.info.vocab_size, model.info.eos_token_ids)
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
        if self._seeds and params.seed is None:  # before the first wait, so in order of arrival
            params = replace(params, seed=self._seeds.getrandbits(62))
        grammar = None
        if constraints(params):
            grammar = await self._grammar_pool.run(self._grammars.compile, params)

        def make(prompt: Prompt, salt: object) -> list[Sequence]:
            return self._prompts.sequences(prompt, params, n, salt, grammar)

        return await self._sequences(given, Room(self._context, 0, params.max_tokens), held, make)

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
        priority, scaled = checked(given.priority, int | None, "priority") or 0, None
        adapters, name = self._model.adapters, checked(given.adapter, str | None, "adapter")
        if name is not None and name not in adapters:
            raise InvalidRequestError(
                f"there is none named {name[:100]!r} in lora_modules", "adapter"
            )
        content = adapters.get(name or "")  # changes every key and value, and no embedding
        if isinstance(ready := given.prompt, Preprocessed):
            expect_no_template(given)
            salt = self._processor.options(given).salt
            prompt = await self._accept(ready, salt, Shaping.read(given, room), held)
            sequences = await self._text.run(make, prompt, (salt, content))
        else:
            rendered, loaded, salt = await self._load(given, held, room)
            expand, scaled = partial(self._prompts.expand, rendered, loaded.all), loaded.scaled
            sequences = await self._text.run(lambda: make(expand(), (salt, content)))
        for sequence in sequences:
            sequence.scaled, sequence.priority = scaled or {}, priority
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
        return await pool.run(self._prompts.export, rendered, loaded.all)

    async def tokenize(self, given: Input, held: ExitStack) -> Tokens:
        rendered, loaded, _ = await self._load(given, held, Room(self._context, counting=True))
        prompt = await self._text.run(self._prompts.expand, rendered, loaded.all)
        counts = [sum(item.tokens for item in items) for items in loaded.items]
        return Tokens(prompt.tokens, counts, loaded.page_counts)

    async def detokenize(self, token_ids: object, held: ExitStack) -> str:
        return await self._text.run(self._prompts.text_of, token_ids)

    async def _load(
        self, given: Input, held: ExitStack, room: Room | None = None
    ) -> tuple[RenderedPrompt, Loaded, str | None]:
        def first() -> tuple[Options, RenderedPrompt]:
            shaping = Shaping.read(given, room or Room(self._context))
            return self._processor.options(given), self._prompts.render(given, shaping)

        options, rendered = await self._text.run(first)
        shaping = rendered.shaping
        if not rendered.parts:
            return rendered, Loaded([], []), options.salt

        async def widen(places: list[int]) -> Room:
            """Through the template again, so that pages are just what so many images would be."""
            nonlocal rendered
            rendered = await self._text.run(self._prompts.render, given, shaping, places)
            return shaping.room_beside(len(rendered.tokens))

        left = shaping.room_beside(len(rendered.tokens))
        chat = not isinstance(given.prompt, RawPrompt)
        loaded = await self.loader.load(
            rendered.parts, options, left, held, widen if chat else None
        )
        if scaled := loaded.scaled:
            sizes = ", ".join(f"{where} to {w}x{h}" for where, (w, h) in scaled.items())
            logging.getLogger("foveal").info("Scaled down to fit: %.500s", sizes)
        return rendered, loaded, options.salt

    async def encoding(self, given: Input, held: ExitStack) -> tuple[Sequence, Structure]:
        """A sequence that asks only for the embeddings of a content part, or of an image."""
        own = given.prompt
        part = read_part(own, "item") if isinstance(own, dict) else Part("image", own, "item")
        if part.embedded:
            raise InvalidRequestError("it is encoded already", "item")
        self._prompts.check_items([(part.modality, part.where)])
        options = replace(
            self._processor.options(given), sized=[part.modality]
        )  # nobody could be told
        [item] = (await self.loader.load([part], options, Room(self._context), held)).all
        spans = [Span(tile.key, list(range(tile.tokens)), tile) for tile in item.tiles]
        tiles = [(tile.tokens, tile.grid) for tile in item.tiles]
        structure = Structure(item.modality, self._model.fingerprint, item.text, tiles)
        return Sequence([], spans, None), structure

    async def encoded(self, spans: list[Span], structure: Structure) -> Encoded:
        pieces = [span.embeddings for span in spans if span.embeddings is not None]
        joined = await self._cpu.run(lambda: torch.cat([piece[:].cpu() for piece in pieces]))
        return Encoded(joined, structure.dump())


def _bytes_to_accept(ready: Preprocessed) -> int:
    """A copy of each tensor, in float32 if it is narrower, and scratch to check the largest."""
    sizes = [0]
    with suppress(AttributeError, TypeError):  # `accept` says what is wrong with them
        for inputs in ready.media.values():
            sizes += [t.nbytes * max(1, 4 // t.itemsize) for t in inputs.tensors.values()]
    return sum(sizes) + 2 * max(sizes)

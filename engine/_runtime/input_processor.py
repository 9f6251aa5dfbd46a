"""Takes a caller's input to sequences for the scheduler, moving each stage to its pool."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from engine._api.encoded import Encoded, Structure
from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams, constraints
from engine._api.preprocessed import Preprocessed
from engine._api.results import Tokens
from engine._inputs.chat import Part, read_part
from engine._inputs.media_processor import MediaItem, MediaProcessor, Options
from engine._inputs.prompts import Prompts, RenderedPrompt
from engine._models.loader import Model
from engine._runtime.media_loader import MediaLoader
from engine._sampling.grammar import Grammars
from engine._scheduler.sequence import Sequence, Span
from media import Pool

MediaKwargs = tuple[Any, Any, Any]


class Pools(NamedTuple):
    io: Pool
    cpu: Pool
    text: Pool
    grammar: Pool


class InputProcessor:
    """Runs on the loop. Text and grammars have pools of their own, which media cannot fill.

    `raw` is a request's `mm_processor_kwargs`, `media_io_kwargs` and `cache_salt`, unchecked.
    """

    def __init__(
        self,
        model: Model,
        prompts: Prompts,
        processor: MediaProcessor,
        loader: MediaLoader,
        pools: Pools,
    ) -> None:
        self._model = model
        self._grammars = Grammars(model.tokenizer, model.vocabulary, model.eos)
        self._prompts = prompts
        self._processor = processor
        self.loader = loader
        self._text, self._cpu, self._grammar_pool = pools.text, pools.cpu, pools.grammar

    async def sequences(
        self,
        given: object,
        params: SamplingParams,
        n: int,
        tools: object,
        raw: MediaKwargs,
        held: ExitStack,
    ) -> list[Sequence]:
        """One for each of `n` choices. The media is loaded, hashed and held once for all."""
        prompts, grammar = self._prompts, None
        if self._model.decoder is None:
            raise InvalidRequestError("this engine only encodes media (encode_only)")
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError("must be a SamplingParams", "params")
        if constraints(params):
            grammar = await self._grammar_pool.run(self._grammars.compile, params)
        if isinstance(given, Preprocessed):
            if tools:
                raise InvalidRequestError("a preprocessed prompt has no place for tools", "tools")
            salt = self._processor.options(*raw).salt
            pool = self._cpu if given.media else self._text
            prompt = await pool.run(prompts.accept, given, salt)
            tiles = [span.tile for span in prompt.spans if span.tile]
            await self.loader.reserve(
                sum(t.nbytes for x in tiles for t in x.tensors.values()), held
            )
            return await self._text.run(prompts.sequences, prompt, params, n, salt, grammar)
        rendered, items, options = await self._load(given, tools, raw, held)
        salt = options.salt
        return await self._text.run(
            lambda: prompts.sequences(prompts.expand(rendered, items), params, n, salt, grammar)
        )

    async def preprocess(
        self, messages: object, tools: object, raw: MediaKwargs, held: ExitStack
    ) -> Preprocessed:
        rendered, items, _ = await self._load(messages, tools, raw, held)
        return await (self._cpu if items else self._text).run(self._prompts.export, rendered, items)

    async def tokenize(
        self, messages: object, tools: object, raw: MediaKwargs, held: ExitStack
    ) -> Tokens:
        rendered, items, _ = await self._load(messages, tools, raw, held)
        return await self._text.run(self._prompts.count, rendered, items)

    async def _load(
        self, messages: object, tools: object, raw: MediaKwargs, held: ExitStack
    ) -> tuple[RenderedPrompt, list[MediaItem], Options]:
        prompts = self._prompts
        options, rendered = await self._text.run(
            lambda: (self._processor.options(*raw), prompts.render(messages, tools))
        )
        if not rendered.parts:
            return rendered, [], options
        items = await self.loader.load(
            rendered.parts, options, lambda n: prompts.check_length(len(rendered.tokens) + n), held
        )
        return rendered, items, options

    async def encoding(
        self, given: object, raw: MediaKwargs, held: ExitStack
    ) -> tuple[Sequence, Structure]:
        """A sequence that asks only for the embeddings of a content part, or of an image."""
        part = read_part(given, "item") if isinstance(given, dict) else Part("image", given, "item")
        if part.embedded:
            raise InvalidRequestError("it is encoded already", "item")
        self._prompts.check_items([(part.modality, part.where)])
        options = self._processor.options(*raw)
        [item] = await self.loader.load([part], options, self._prompts.check_length, held)
        spans = [Span(tile.key, list(range(tile.tokens)), tile) for tile in item.tiles]
        tiles = [(tile.tokens, tile.grid) for tile in item.tiles]
        structure = Structure(item.modality, self._model.fingerprint, item.text, tiles)
        return Sequence([], spans, None), structure

    async def encoded(self, spans: list[Span], structure: Structure) -> Encoded:
        pieces = [span.embeddings for span in spans if span.embeddings is not None]
        return Encoded(await self._cpu.run(torch.cat, pieces), structure.dump())

"""Takes a caller's input to a sequence for the scheduler, moving each stage to its pool."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from engine._api.encoded import Encoded, Structure
from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams, constraints
from engine._api.preprocessed import Preprocessed
from engine._api.results import Tokens
from engine._inputs.chat import Part, read_part
from engine._inputs.media_processor import Item, Options, Recipes
from engine._inputs.prompts import Draft, Prompts
from engine._models.loader import Model
from engine._runtime.media_loader import Items
from engine._sampling.grammar import Grammars
from engine._scheduler.sequence import Sequence, Span
from media import Pool

Raw = tuple[Any, Any, Any]


class Pools(NamedTuple):
    io: Pool
    cpu: Pool
    text: Pool
    grammar: Pool


class Intake:
    """Runs on the loop. Text and grammars have pools of their own, which media cannot fill.

    `raw` is a request's `mm_processor_kwargs`, `media_io_kwargs` and `cache_salt`, unchecked.
    """

    def __init__(
        self, model: Model, prompts: Prompts, recipes: Recipes, items: Items, pools: Pools
    ) -> None:
        self._model = model
        self._grammars = Grammars(model.tokenizer, model.vocabulary, model.eos)
        self._prompts = prompts
        self._recipes = recipes
        self.items = items
        self._text, self._cpu, self._grammar_pool = pools.text, pools.cpu, pools.grammar

    async def sequence(
        self, given: object, params: SamplingParams, tools: object, raw: Raw, held: ExitStack
    ) -> Sequence:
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
            salt = self._recipes.options(*raw).salt
            pool = self._cpu if given.media else self._text
            prompt = await pool.run(prompts.accept, given, salt)
            tiles = [span.tile for span in prompt.spans if span.tile]
            await self.items.reserve(sum(t.nbytes for x in tiles for t in x.tensors.values()), held)
            return await self._text.run(prompts.sequence, prompt, params, salt, grammar)
        draft, items, options = await self._load(given, tools, raw, held)
        return await self._text.run(
            lambda: prompts.sequence(prompts.expand(draft, items), params, options.salt, grammar)
        )

    async def preprocess(
        self, messages: object, tools: object, raw: Raw, held: ExitStack
    ) -> Preprocessed:
        draft, items, _ = await self._load(messages, tools, raw, held)
        return await (self._cpu if items else self._text).run(self._prompts.export, draft, items)

    async def tokenize(self, messages: object, tools: object, raw: Raw, held: ExitStack) -> Tokens:
        draft, items, _ = await self._load(messages, tools, raw, held)
        return await self._text.run(self._prompts.count, draft, items)

    async def _load(
        self, messages: object, tools: object, raw: Raw, held: ExitStack
    ) -> tuple[Draft, list[Item], Options]:
        prompts = self._prompts
        options, draft = await self._text.run(
            lambda: (self._recipes.options(*raw), prompts.draft(messages, tools))
        )
        if not draft.parts:
            return draft, [], options
        items = await self.items.load(
            draft.parts, options, lambda n: prompts.check_length(len(draft.tokens) + n), held
        )
        return draft, items, options

    async def encoding(
        self, given: object, raw: Raw, held: ExitStack
    ) -> tuple[Sequence, Structure]:
        """A sequence that asks only for the embeddings of a content part, or of an image."""
        part = read_part(given, "item") if isinstance(given, dict) else Part("image", given, "item")
        if part.embedded:
            raise InvalidRequestError("it is encoded already", "item")
        self._prompts.check_items([(part.modality, part.where)])
        options = self._recipes.options(*raw)
        [item] = await self.items.load([part], options, self._prompts.check_length, held)
        spans = [Span(tile.key, list(range(tile.tokens)), tile) for tile in item.tiles]
        tiles = [(tile.tokens, tile.grid) for tile in item.tiles]
        structure = Structure(item.modality, self._model.fingerprint, item.text, tiles)
        return Sequence([], spans, None), structure

    async def encoded(self, spans: list[Span], structure: Structure) -> Encoded:
        pieces = [span.embeddings for span in spans if span.embeddings is not None]
        return Encoded(await self._cpu.run(torch.cat, pieces), structure.dump())

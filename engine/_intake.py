"""Takes a caller's input to a sequence for the scheduler, moving each stage to its pool."""

from contextlib import ExitStack
from typing import Any

import torch

from engine._chat import Part, read_part
from engine._errors import InvalidRequestError
from engine._items import Items
from engine._params import SamplingParams
from engine._preprocessed import Encoded, Preprocessed
from engine._prompts import Draft, Prompts
from engine._recipes import Item, Options, Recipes
from engine._sequence import Sequence, Span
from media import Pool


class Intake:
    """Runs on the loop. Text has a pool of its own, so that no media can hold it up.

    `raw` is a request's `mm_processor_kwargs`, `media_io_kwargs` and `cache_salt`, unchecked.
    """

    def __init__(
        self, prompts: Prompts, recipes: Recipes, items: Items, text: Pool, cpu: Pool
    ) -> None:
        self._prompts = prompts
        self._recipes = recipes
        self.items = items
        self._text = text
        self._cpu = cpu

    async def sequence(
        self, given: object, params: SamplingParams, raw: tuple[Any, Any, Any], held: ExitStack
    ) -> Sequence:
        prompts = self._prompts
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError("must be a SamplingParams", "params")
        if isinstance(given, Preprocessed):
            salt = self._recipes.options(*raw).salt
            pool = self._cpu if given.media else self._text
            prompt = await pool.run(prompts.accept, given, salt)
            tiles = [span.tile for span in prompt.spans if span.tile]
            await self.items.reserve(sum(t.nbytes for x in tiles for t in x.tensors.values()), held)
            return await self._text.run(prompts.sequence, prompt, params, salt)
        draft, items, options = await self._load(given, raw, held)
        return await self._text.run(
            lambda: prompts.sequence(prompts.expand(draft, items), params, options.salt)
        )

    async def preprocess(
        self, messages: object, raw: tuple[Any, Any, Any], held: ExitStack
    ) -> Preprocessed:
        draft, items, _ = await self._load(messages, raw, held)
        return await (self._cpu if items else self._text).run(self._prompts.export, draft, items)

    async def _load(
        self, messages: object, raw: tuple[Any, Any, Any], held: ExitStack
    ) -> tuple[Draft, list[Item], Options]:
        prompts = self._prompts
        options, draft = await self._text.run(
            lambda: (self._recipes.options(*raw), prompts.draft(messages))
        )
        if not draft.parts:
            return draft, [], options
        items = await self.items.load(
            draft.parts, options, lambda n: prompts.check_length(len(draft.tokens) + n), held
        )
        return draft, items, options

    async def encoding(self, given: object, raw: tuple[Any, Any, Any], held: ExitStack) -> Sequence:
        """A sequence that asks only for the embeddings of a content part, or of an image."""
        part = read_part(given, "item") if isinstance(given, dict) else Part("image", given, "item")
        self._prompts.check_items([(part.modality, part.where)])
        options = self._recipes.options(*raw)
        [item] = await self.items.load([part], options, self._prompts.check_length, held)
        spans = [Span(tile.key, list(range(tile.tokens)), tile) for tile in item.tiles]
        return Sequence([], spans, None)

    async def encoded(self, sequence: Sequence, given: object) -> Encoded:
        modality = read_part(given, "item").modality if isinstance(given, dict) else "image"
        pieces = [span.embeddings for span in sequence.spans if span.embeddings is not None]
        return Encoded(modality, await self._cpu.run(torch.cat, pieces))

"""Builds token ids, and the places of the media among them. All of it runs in workers."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Annotated, Any

import msgspec
from jinja2 import TemplateError

from engine._chat import Part, read_messages
from engine._checked import checked
from engine._errors import InvalidRequestError
from engine._layouts import embed_positions, join_items, split_items
from engine._params import SamplingParams, with_defaults
from engine._preprocessed import MediaInputs, Preprocessed
from engine._recipes import Item, Recipes
from engine._reply import Reply
from engine._sequence import Sequence, Span, Tile
from engine._settings import Modality, Settings
from engine.models import Model
from media import content_hash


class Draft(msgspec.Struct, frozen=True):
    """A rendered chat whose media is not loaded yet."""

    texts: list[str]  # before, between and after the parts
    parts: list[Part]
    tokens: list[int]  # of the texts alone


class Prompt(msgspec.Struct, frozen=True):
    tokens: list[int]
    spans: list[Span]


class Prompts:
    def __init__(self, model: Model, recipes: Recipes, settings: Settings, context: int) -> None:
        self._model = model
        self._family = model.family
        self._recipes = recipes
        self._settings = settings
        self._context = context

    def check_length(self, tokens: int, exact: bool = False) -> None:
        if tokens >= self._context:
            raise InvalidRequestError(
                f"the prompt has {'' if exact else 'at least '}{tokens} tokens, which leaves no "
                f"room for a reply in the model's context of {self._context} tokens",
                "messages",
            )

    def check_items(self, items: Iterable[tuple[Modality, str]]) -> None:
        """Each item is its modality and its name in errors."""
        counts: Counter[Modality] = Counter()
        for modality, where in items:
            counts[modality] += 1
            limit = self._settings.limit_mm_per_prompt.get(modality)
            if modality not in self._family.placeholders:
                raise InvalidRequestError(f"this model does not take {modality} input", where)
            if limit is not None and counts[modality] > limit:
                raise InvalidRequestError(f"a request may hold {limit} {modality} items", where)
            if counts.total() > (most := self._settings.max_media_items):
                raise InvalidRequestError(f"a request may hold {most} media items", where)

    def draft(self, messages: object) -> Draft:
        tokenizer, placeholders = self._model.tokenizer, self._family.placeholders
        characters = pieces = 0

        def escape(text: str) -> str:  # stops at a huge chat before much is spent on it
            nonlocal characters, pieces
            characters, pieces = characters + len(text), pieces + 1
            self.check_length(max(tokenizer.least_tokens(characters), pieces // 4))
            return tokenizer.escape(text)

        chat, parts = read_messages(messages, escape, as_parts=bool(placeholders))
        self.check_items((part.modality, part.where) for part in parts)
        text = self._render(chat)
        # The caller's text is escaped, so each placeholder here was written for a part.
        split = [text]
        if parts:
            split = re.split(f"({'|'.join(map(re.escape, placeholders.values()))})", text)
        if split[1::2] != [placeholders[part.modality] for part in parts]:
            raise InvalidRequestError(
                "the model's chat template has no place for media in that role", "messages"
            )
        tokens = self._encode("".join(split[::2]))
        self.check_length(len(tokens), exact=not parts)
        return Draft(split[::2], parts, tokens)

    def _render(self, chat: list[dict[str, Any]]) -> str:
        processor = self._family.processor
        if not processor.chat_template:
            raise InvalidRequestError("the model has no chat template", "messages")
        try:
            return str(
                processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            )
        except (TemplateError, TypeError, ValueError) as error:
            message = f"the model's chat template refused them: {str(error)[:200]}"
            raise InvalidRequestError(message, "messages") from None

    def _encode(self, text: str) -> list[int]:
        # As in `transformers`: a processor adds the start token, unless the template wrote it.
        start = self._family.tokenizer.bos_token
        add = bool(self._family.placeholders) and not (start and text.startswith(start))
        return self._model.tokenizer.encode(text, add_special_tokens=add)

    def expand(self, draft: Draft, items: list[Item]) -> Prompt:
        if not items:
            return Prompt(draft.tokens, [])
        # Tokenised whole, as the end of an expansion can merge with the text that follows.
        pairs = zip(items, draft.texts[1:], strict=True)
        tokens = self._encode(draft.texts[0] + "".join(item.text + text for item, text in pairs))
        self.check_length(len(tokens), exact=True)
        marks = set(self._family.embedding_tokens.values())
        positions = [at for at, token in enumerate(tokens) if token in marks]
        return Prompt(
            tokens, _place([t for item in items for t in item.tiles], positions, "messages")
        )

    def export(self, draft: Draft, items: list[Item]) -> Preprocessed:
        prompt = self.expand(draft, items)
        spans = iter(prompt.spans)
        grouped: dict[Modality, list[tuple[Item, list[Span]]]] = {}
        for item in items:
            grouped.setdefault(item.modality, []).append(
                (item, list(islice(spans, len(item.tiles))))
            )
        return Preprocessed(prompt.tokens, {m: join_items(group) for m, group in grouped.items()})

    def accept(self, given: Preprocessed, salt: str | None) -> Prompt:
        """Check everything in a caller's prompt that the device would otherwise trip over."""
        ids = given.token_ids.tolist() if hasattr(given.token_ids, "tolist") else given.token_ids
        token = Annotated[int, msgspec.Meta(ge=0, lt=self._model.vocabulary)]
        expected = Annotated[list[token], msgspec.Meta(min_length=1)]
        tokens: list[int] = checked(ids, expected, "token_ids")
        self.check_length(len(tokens), exact=True)
        spans: list[Span] = []
        counted: list[tuple[Modality, str]] = []
        taken: set[int] = set()
        for modality, inputs in checked(given.media, dict[Modality, Any], "media").items():
            where = f"media.{modality}"
            if not isinstance(inputs, MediaInputs) or not isinstance(inputs.tensors, Mapping):
                raise InvalidRequestError("must be a MediaInputs", where)
            items = split_items(inputs, where)
            counted += [(modality, where)] * len(items)
            self.check_items(counted or [(modality, where)])
            try:
                tiles = [t for item in items for t in self._recipes.tiles(modality, item, salt)]
            except ValueError as error:
                raise InvalidRequestError(str(error), where) from None
            mark = self._family.embedding_tokens[modality]
            spans += _place(tiles, embed_positions(inputs, tokens, mark, taken, where), where)
        return Prompt(tokens, sorted(spans, key=lambda span: span.positions[0]))

    def sequence(self, prompt: Prompt, params: SamplingParams, salt: str | None) -> Sequence:
        model, length = self._model, len(prompt.tokens)
        room = self._context - length
        if (params.max_tokens or 0) > room:
            raise InvalidRequestError(
                f"the prompt's {length} tokens and {params.max_tokens} more exceed the model's "
                f"context of {self._context} tokens",
                "max_tokens",
            )
        if max(params.logit_bias or [0]) >= model.vocabulary:
            raise InvalidRequestError(f"token ids must be under {model.vocabulary}", "logit_bias")
        params = with_defaults(params, {**model.sampling, "max_tokens": room})
        root = content_hash((model.identity, salt))
        sequence = Sequence(
            list(prompt.tokens),
            prompt.spans,
            root if self._settings.enable_prefix_caching else None,
            Reply(params, prompt.tokens, model.tokenizer, model.eos),
        )
        sequence.extend_keys()
        return sequence


def _place(tiles: list[Tile], positions: list[int], where: str) -> list[Span]:
    needed = sum(tile.tokens for tile in tiles)
    if needed != len(positions):
        raise InvalidRequestError(
            f"the prompt has {len(positions)} places for the media's {needed} embeddings", where
        )
    places = iter(positions)
    return [Span(tile.key, list(islice(places, tile.tokens)), tile) for tile in tiles]

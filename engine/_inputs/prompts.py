"""Builds token ids, and the places of the media among them. All of it runs in workers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice, pairwise
from typing import Annotated, Any

import msgspec

from engine._api.errors import ContextLengthError, InvalidRequestError, StartupError, checked
from engine._api.params import SamplingParams, for_choice, with_defaults
from engine._api.preprocessed import Input, MediaInputs, Preprocessed, RawPrompt
from engine._api.settings import Modality, Settings
from engine._inputs.chat import Part, escape_all, part_reader, read_messages, with_places
from engine._inputs.fitting import Room
from engine._inputs.layouts import embed_positions, join_items, split_items
from engine._inputs.media_processor import EMBEDDINGS, MediaItem, MediaProcessor
from engine._inputs.shaping import Shaping
from engine._inputs.template import Template
from engine._models.loader import Model
from engine._models.step import Tile
from engine._sampling.grammar import Grammar
from engine._sampling.replies import Manner, Replies
from engine._scheduler.sequence import Sequence, Span
from media import content_hash

_MOST_COUNTED = 1 << 22  # characters that are tokenised though they cannot fit the context


class RenderedPrompt(msgspec.Struct, frozen=True):
    """A prompt whose media is not loaded yet."""

    pieces: list[Any]  # texts, or lists of ids: before, between and after the parts
    parts: list[Part]
    tokens: list[int]  # of the pieces alone
    manner: Manner
    shaping: Shaping


class Prompt(msgspec.Struct, frozen=True):
    tokens: list[int]
    spans: list[Span]
    manner: Manner = Manner()


class Prompts:
    def __init__(
        self, model: Model, processor: MediaProcessor, settings: Settings, context: int
    ) -> None:
        self._model = model
        self._family = model.family
        self._template = Template(model.family, model.marks)
        self._replies = Replies(model)
        self._processor = processor
        self._settings = settings
        self._context = context
        self._escape = _escaper(model) if settings.allow_special_tokens else model.tokenizer.escape
        try:
            defaults = settings.default_chat_template_kwargs
            self._template.variables.check(defaults, "default_chat_template_kwargs")
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None

    def _check_text(self, shaping: Shaping, characters: int, strings: int = 1) -> None:
        """Stops at a huge text before much is spent on it."""
        least = max(self._model.tokenizer.least_tokens(characters), strings // 4)
        bounded = characters + 64 * strings <= _MOST_COUNTED
        (shaping if bounded else Room(self._context)).check(least)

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

    def render(
        self, given: Input, shaping: Shaping, places: list[int] | None = None
    ) -> RenderedPrompt:
        """A chat's media parts get one placeholder each, or as many as their `places`."""
        messages, tools = given.prompt, given.tools
        if isinstance(messages, RawPrompt):
            expect_no_template(given)
            return self._render_raw(messages, shaping)
        if tools and not self._model.info.tool_call_format:
            raise InvalidRequestError("the model's chat template takes no tools", "tools")
        characters = strings = 0

        def escape(text: str) -> str:
            nonlocal characters, strings
            characters, strings = characters + len(text), strings + 1
            self._check_text(shaping, characters, strings)
            return self._escape(text)

        try:
            chat, parts = read_messages(messages, escape)
            tools = escape_all(checked(tools, list[dict[str, Any]] | None, "tools"), escape) or None
            own = escape_all(given.chat_template_kwargs, escape)
        except RecursionError:
            raise InvalidRequestError("something is nested too deeply", "messages") from None
        self.check_items((part.modality, part.where) for part in parts)
        open_ended = chat[-1]["content"][-1]["type"] == "text" and "tool_calls" not in chat[-1]
        if shaping.continue_final_message and not open_ended:
            raise InvalidRequestError("the last message must end in text", "continue_final_message")
        if places:
            chat, parts = with_places(chat, parts, places)
        # The caller's text is escaped, so each placeholder here was written for a part.
        defaults = self._settings.default_chat_template_kwargs
        variables = self._template.variables.read(defaults, own, given.reasoning_effort)
        text = self._template.render(
            chat,
            tools,
            lambda text: bool(self._cut_text(text, parts)),
            variables,
            add_generation_prompt=shaping.add_generation_prompt,
            continue_final_message=shaping.continue_final_message,
        )
        if (pieces := self._cut_text(text, parts)) is None:
            raise InvalidRequestError("the model's chat template drops some media", "messages")
        manner = Manner(calls=bool(tools), continues=shaping.continue_final_message)
        return self._rendered(pieces, parts, manner, shaping)

    def _render_raw(self, prompt: RawPrompt, shaping: Shaping) -> RenderedPrompt:
        given = checked(prompt.media, list[dict[str, Any]], "media")
        read = part_reader()
        parts = [read(part, f"media[{index}]") for index, part in enumerate(given)]
        self.check_items((part.modality, part.where) for part in parts)
        pieces: list[Any] | None
        if isinstance(prompt.content, str):
            self._check_text(shaping, len(prompt.content))
            text = self._family.with_placeholders(prompt.content) if parts else prompt.content
            pieces = self._cut_text(text, parts)
        else:
            pieces = self._cut_ids(self._token_ids(prompt.content, "prompt", shaping), parts)
        if pieces is None:
            wanted = " ".join(self._family.placeholders[part.modality] for part in parts)
            raise InvalidRequestError(f"its placeholders must be {wanted[:200]}", "prompt")
        templated = checked(prompt.templated, bool, "templated")
        return self._rendered(pieces, parts, Manner(raw=True, chat=templated), shaping)

    def _rendered(
        self, pieces: list[Any], parts: list[Part], manner: Manner, shaping: Shaping
    ) -> RenderedPrompt:
        if shaping.add_special_tokens is None:  # a processor does, unlike a text model's template
            usual = manner.raw or bool(self._family.placeholders)
            shaping = msgspec.structs.replace(shaping, add_special_tokens=usual)
        tokens = self._encode(pieces, [""] * len(parts), bool(shaping.add_special_tokens))
        if not (tokens or parts or shaping.room.counting):
            raise InvalidRequestError("the prompt is empty", "prompt")
        shaping.check(len(tokens), exact=not parts)
        return RenderedPrompt(pieces, parts, tokens, manner, shaping)

    def _cut_text(self, text: str, parts: list[Part]) -> list[str] | None:
        return _cut(text, parts, self._family.placeholders)

    def _cut_ids(self, ids: list[int], parts: list[Part]) -> list[list[int]] | None:
        """With each id as a character, since a placeholder may be several tokens."""
        marks = {
            modality: "".join(map(chr, self._model.tokenizer.encode(placeholder)))
            for modality, placeholder in self._family.placeholders.items()
        }
        pieces = _cut("".join(map(chr, ids)), parts, marks)
        return None if pieces is None else [list(map(ord, piece)) for piece in pieces]

    def _token_ids(self, given: Any, param: str, shaping: Shaping) -> list[int]:
        token = Annotated[int, msgspec.Meta(ge=0, lt=self._model.info.vocab_size)]
        expected = Annotated[list[token], msgspec.Meta(min_length=1)]
        ids: list[int] = checked(getattr(given, "tolist", lambda: given)(), expected, param)
        shaping.check(len(ids), exact=True)
        return ids

    def text_of(self, given: object) -> str:
        token = Annotated[int, msgspec.Meta(ge=0, lt=self._model.info.vocab_size)]
        ids = checked(getattr(given, "tolist", lambda: given)(), list[token], "token_ids")
        return self._model.tokenizer.decode_all(ids)

    def _encode(self, pieces: list[Any], expansions: list[str], add_start: bool) -> list[int]:
        encode = self._model.tokenizer.encode
        pairs = zip(expansions, pieces[1:], strict=True)
        if not isinstance(pieces[0], str):
            return [*pieces[0], *(token for text, ids in pairs for token in encode(text) + ids)]
        # Tokenised whole, as the end of an expansion can merge with the text that follows.
        text = pieces[0] + "".join(map("".join, pairs))
        # As in `transformers`: a processor adds the start token, unless the template wrote it.
        start = self._family.tokenizer.bos_token
        return encode(text, add_start and not (start and text.startswith(start)))

    def expand(self, rendered: RenderedPrompt, items: list[MediaItem]) -> Prompt:
        tokens, shaping, manner, spans = rendered.tokens, rendered.shaping, rendered.manner, []
        if items:
            texts = [self._family.numbered(item.text, index) for index, item in enumerate(items)]
            tokens = self._encode(rendered.pieces, texts, bool(shaping.add_special_tokens))
            shaping.check(len(tokens), exact=True)
            marks = {*self._family.embedding_tokens.values(), *self._family.other_embedding_tokens}
            places = [at for at, token in enumerate(tokens) if token in marks]
            spans = self._place([(item.modality, item.tiles) for item in items], places, "messages")
        return Prompt(*shaping.fit(tokens, spans, self._model, manner.chat), manner)

    def export(self, rendered: RenderedPrompt, items: list[MediaItem]) -> Preprocessed:
        if embedded := [part.where for part in rendered.parts if part.embedded]:
            raise InvalidRequestError("embeddings need no preprocessing", embedded[0])
        prompt = self.expand(rendered, items)
        spans = iter(prompt.spans)
        grouped: dict[Modality, list[tuple[MediaItem, list[Span]]]] = {}
        for item in items:
            grouped.setdefault(item.modality, []).append(
                (item, list(islice(spans, len(item.tiles))))
            )
        return Preprocessed(
            prompt.tokens, {m: join_items(group, self._family) for m, group in grouped.items()}
        )

    def accept(self, given: Preprocessed, salt: str | None, shaping: Shaping) -> Prompt:
        """Check everything in a caller's prompt that the device would otherwise trip over."""
        tokens = self._token_ids(given.token_ids, "token_ids", shaping)
        spans: list[Span] = []
        counted: list[tuple[Modality, str]] = []
        taken: set[int] = set()
        for modality, inputs in checked(given.media, dict[Modality, Any], "media").items():
            where = f"media.{modality}"
            if not isinstance(inputs, MediaInputs) or not isinstance(inputs.tensors, Mapping):
                raise InvalidRequestError("must be a MediaInputs", where)
            items = split_items(inputs, self._settings.max_media_items, where)
            counted += [(modality, where)] * len(items)
            self.check_items(counted or [(modality, where)])
            try:
                tiled = [self._processor.tiles(modality, item, salt) for item in items]
            except ValueError as error:
                raise InvalidRequestError(str(error), where) from None
            mark = self._family.embedding_tokens[modality]
            ranges = embed_positions(inputs, tokens, mark, taken, where)
            if len(ranges) != len(tiled):  # runs of patch tokens, not one range for each item
                spans += self._place([(modality, t) for t in tiled], list(chain(*ranges)), where)
                continue
            for tiles, positions in zip(tiled, ranges, strict=True):
                spans += self._place([(modality, tiles)], positions, where)
        spans.sort(key=lambda span: span.positions[0])
        if any(a.positions[-1] > b.positions[0] for a, b in pairwise(spans)):
            raise InvalidRequestError("one item lies inside a tile of another", "media")
        return Prompt(*shaping.fit(tokens, spans, self._model, chat=True))

    def _place(
        self, items: list[tuple[Modality, list[Tile]]], positions: list[int], where: str
    ) -> list[Span]:
        needed = sum(tile.tokens for _, tiles in items for tile in tiles)
        if needed != len(positions):
            raise InvalidRequestError(
                f"the prompt has {len(positions)} places for the media's {needed} embeddings", where
            )
        places, spans = iter(positions), []
        for modality, tiles in items:
            most = self._family.two_way_tokens if modality != "audio" else 0
            spans += [_span(tile, list(islice(places, tile.tokens)), most, where) for tile in tiles]
            spans[-1].ends_item = True
        return spans

    def sequences(
        self,
        prompt: Prompt,
        params: SamplingParams,
        n: int,
        salt: object,
        grammar: Grammar | None,
    ) -> list[Sequence]:
        """One for each of `n` choices."""
        model, length = self._model, len(prompt.tokens)
        room = self._context - length
        if cap := int(model.info.sampling.get("max_tokens", 0)):  # the operator's
            most = min(cap, params.max_tokens or room)
            params = msgspec.structs.replace(params, max_tokens=most)
        if (params.max_tokens or 0) > room:
            why = f"it has {length} tokens and asks for {params.max_tokens} more"
            raise ContextLengthError(Room(self._context).overflow(why), "max_tokens")
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if max(getattr(params, name) or [0]) >= model.info.vocab_size:
                raise InvalidRequestError(f"token ids must be under {model.info.vocab_size}", name)
        params = with_defaults(params, {**model.info.sampling, "max_tokens": room})
        [shared], bans = self.alone(prompt, salt), self._replies.bans(params)
        sequences, prediction = [], self._replies.prediction(params)
        for each in (for_choice(params, index) for index in range(n)):
            reply = self._replies.new(prompt.tokens, prompt.manner, each, grammar, bans, prediction)
            sequences.append(shared.fork(reply))
            sequences[-1].readout = reply.readout
        return sequences

    def alone(self, prompt: Prompt, salt: object) -> list[Sequence]:
        """One sequence, which has no reply."""
        if self._family.needs_media and not prompt.spans:
            raise InvalidRequestError(self._family.needs_media, "messages")
        info = self._model.info
        root = content_hash((info.folder, salt)) if self._settings.enable_prefix_caching else None
        sequence = Sequence(prompt.tokens, prompt.spans, root)
        sequence.extend_keys()
        sequence.expect_forks(info.eos_token_ids)
        return [sequence]


def expect_no_template(given: Input) -> None:
    """A prompt that is past the chat template would not show what is meant for that."""
    for name in ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message"):
        if getattr(given, name):
            raise InvalidRequestError("this prompt gets no chat template", name)


def _escaper(model: Model) -> Callable[[str], str]:
    """Leaves a caller's special tokens alone, but for those that stand for media."""
    tokenizer, family = model.tokenizer, model.family
    placeholders = (id_ for text in family.placeholders.values() for id_ in tokenizer.encode(text))
    media = {*placeholders, *family.embedding_tokens.values(), *family.other_embedding_tokens}
    return tokenizer.escaper(tokenizer.special_ids - media)


def _cut(text: str, parts: list[Part], marks: Mapping[Modality, str]) -> list[str] | None:
    """What lies around the placeholders. None if those are not the parts'."""
    if not parts:
        return [text]
    split = re.split(f"({'|'.join(map(re.escape, marks.values()))})", text)
    return split[::2] if split[1::2] == [marks[part.modality] for part in parts] else None


def _span(tile: Tile, positions: list[int], two_way_tokens: int, where: str) -> Span:
    span = Span(tile.key, positions, tile, grid=tile.grid, two_way=two_way_tokens > 0)
    if (tile.grid or span.two_way) and positions[-1] - positions[0] >= tile.tokens:
        raise InvalidRequestError("the places of an image or a frame must be adjacent", where)
    if 0 < two_way_tokens < tile.tokens:
        raise InvalidRequestError(f"an image or a frame may have {two_way_tokens} tokens", where)
    if EMBEDDINGS in tile.tensors:
        span.fill(tile.tensors[EMBEDDINGS])
    return span

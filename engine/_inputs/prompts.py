"""Builds token ids, and the places of the media among them. All of it runs in workers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice, pairwise, zip_longest
from typing import Annotated, Any

import msgspec

from engine._api.errors import ContextLengthError, InvalidRequestError, StartupError, checked
from engine._api.params import SamplingParams, with_changes, with_defaults
from engine._api.preprocessed import Input, MediaInputs, Preprocessed, RawPrompt
from engine._api.settings import Modality, Settings
from engine._inputs.chat import Chat, Escaper, Part, part_reader, read_messages, with_places
from engine._inputs.fitting import Room
from engine._inputs.keys import UnknownKeys
from engine._inputs.layouts import embed_positions, join_items, split_items
from engine._inputs.media_processor import EMBEDDINGS, MediaItem, MediaProcessor
from engine._inputs.retrieval import TextPair
from engine._inputs.sequences import build_sequence
from engine._inputs.shaping import Shaping
from engine._inputs.template import Template
from engine._inputs.text_meter import MOST_COUNTED, TextMeter
from engine._models.chat_formats import ChatFormat
from engine._models.loader import Model
from engine._models.long_text import WINDOW, WindowCache
from engine._models.step import Tile
from engine._outputs.replies import OutputMode, Replies
from engine._scheduler.sequence import Sequence, Span
from media import content_hash

_COUNTED_PAST = 4  # contexts. Of a longer prompt, a refusal gives only a lower bound.


class RenderedPrompt(msgspec.Struct, frozen=True):
    """A prompt whose media is not loaded yet."""

    pieces: list[Any]  # texts, or lists of ids: before, between and after the parts
    parts: list[Part]
    tokens: list[int]  # the whole prompt, already cut, if it has no parts
    text_tokens: int  # of the pieces alone
    message_tokens: dict[int, int]  # of the text of each message that has parts, by its index
    output_mode: OutputMode
    shaping: Shaping
    ignored_fields: tuple[str, ...] = ()


class Prompt(msgspec.Struct, frozen=True):
    tokens: list[int]
    spans: list[Span]
    output_mode: OutputMode = OutputMode()


class Prompts:
    def __init__(
        self, model: Model, processor: MediaProcessor, settings: Settings, context: int
    ) -> None:
        self._model = model
        self._family = model.family
        self._templates = {
            each: Template(each.family, each.marks) for each in model.chat_formats.values()
        }
        self._processor = processor
        self._settings = settings
        self._context = context
        self._escape = _escaper(model) if settings.allow_special_tokens else model.tokenizer.escape
        try:
            defaults = settings.default_chat_template_kwargs
            template = self._templates[model.chat_formats[None]]
            template.variables.check(defaults, "default_chat_template_kwargs")
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None

    def adapter_name(self, given: Input) -> str | None:
        """Return the name of the request's adapter, once it is known to be loaded."""
        name: str | None = checked(given.adapter, str | None, "adapter")
        if name is not None and name not in self._model.adapters:
            message = f"there is none named {name[:100]!r} in lora_modules"
            raise InvalidRequestError(message, "adapter")
        return name

    def chat_format(self, given: Input) -> ChatFormat:
        """Return the format of the request's adapter, or else the model's own."""
        return self._model.chat_formats[self.adapter_name(given)]

    def check_items(self, items: Iterable[tuple[Modality, str]]) -> None:
        """Each item is its modality and its name in errors."""
        counts: Counter[Modality] = Counter()
        for modality, where in items:
            counts[modality] += 1
            limit = self._settings.limit_mm_per_prompt.get(modality)
            if modality not in self._family.placeholders:
                raise InvalidRequestError(f"this model does not take {modality} input", where)
            if self._settings.language_model_only:
                message = f"this engine takes no {modality} input, as language_model_only is set"
                raise InvalidRequestError(message, where)
            if limit is not None and counts[modality] > limit:
                raise InvalidRequestError(f"a request may hold {limit} {modality} items", where)
            if counts.total() > (most := self._settings.max_media_items):
                raise InvalidRequestError(f"a request may hold {most} media items", where)

    def render(
        self,
        given: Input,
        shaping: Shaping,
        places: list[int] | None = None,
        reserved: int = 0,
        cache: WindowCache | None = None,
    ) -> RenderedPrompt:
        """A chat's media parts get one placeholder each, or as many as their `places`.

        It raises `NeedsMemory` for a long text, unless that many bytes have been `reserved`.
        """
        messages, tools = given.prompt, given.tools
        meter = TextMeter(self._model.tokenizer, shaping)
        keys = UnknownKeys()
        chat_format = self.chat_format(given)
        if isinstance(messages, TextPair):
            return self._render_pair(messages, meter, reserved, shaping, cache)
        if isinstance(messages, RawPrompt):
            expect_no_template(given)
            if isinstance(messages.content, str):
                meter.add(len(messages.content))
                meter.check_memory(reserved)
            rendered = self._render_raw(messages, shaping, keys, cache)
            return msgspec.structs.replace(rendered, ignored_fields=keys.ignored)
        if tools:
            self._check_tools(chat_format)

        template = self._templates[chat_format]
        escape = Escaper(self._escape, meter.add)
        try:
            chat, parts = read_messages(messages, escape, keys)
            tools = escape(checked(tools, list[dict[str, Any]] | None, "tools")) or None
            own = escape(given.chat_template_kwargs)
        except RecursionError:
            raise InvalidRequestError("something is nested too deeply", "messages") from None
        meter.check_memory(reserved)
        self.check_items((part.modality, part.where) for part in parts)
        open_ended = chat[-1]["content"][-1]["type"] == "text" and "tool_calls" not in chat[-1]
        if shaping.continue_final_message and not open_ended:
            raise InvalidRequestError("the last message must end in text", "continue_final_message")
        if places:
            chat, parts = with_places(chat, parts, places)
        # The caller's text is escaped, so each placeholder here was written for a part.
        defaults = self._settings.default_chat_template_kwargs
        variables = template.variables.read(defaults, own, given.reasoning_effort)
        text = template.render(
            chat,
            tools,
            lambda text: bool(self._cut_text(text, parts)),
            variables,
            add_generation_prompt=shaping.add_generation_prompt,
            continue_final_message=shaping.continue_final_message,
        )
        meter.check_length(len(text))
        if (pieces := self._cut_text(text, parts)) is None:
            raise InvalidRequestError("the model's chat template drops some media", "messages")
        output_mode = OutputMode(calls=bool(tools), continues=shaping.continue_final_message)
        message_tokens = self._message_tokens(chat, parts, cache)
        rendered = self._rendered(pieces, parts, message_tokens, output_mode, shaping, cache)
        ignored = keys.ignored
        if template.variables.ignores(given.reasoning_effort):
            ignored += ("reasoning_effort",)
        return msgspec.structs.replace(rendered, ignored_fields=ignored)

    def _check_tools(self, chat_format: ChatFormat) -> None:
        """Refuse tools unless calls come in the model's format, which is the one that is parsed."""
        served = self._model.info.tool_call_format
        calls = chat_format.marks.calls
        if calls and calls.format != served:
            message = "the adapter's chat template writes calls unlike the model's; merge it"
            raise InvalidRequestError(message, "tools")
        if not served:
            raise InvalidRequestError("the model's chat template takes no tools", "tools")
        if not calls:
            raise InvalidRequestError("the adapter's chat template takes no tools", "tools")

    def _render_pair(
        self,
        pair: TextPair,
        meter: TextMeter,
        reserved: int,
        shaping: Shaping,
        cache: WindowCache | None,
    ) -> RenderedPrompt:
        """Write a query and a document with the reranker's own template."""
        chat = Escaper(self._escape, meter.add)(pair.messages())
        meter.check_memory(reserved)
        text = self._family.hf_processor.apply_chat_template(
            chat,
            chat_template=self._model.pair_template,
            add_generation_prompt=True,
            tokenize=False,
        )
        meter.check_length(len(text))
        return self._rendered([text], [], {}, OutputMode(), shaping, cache)

    def _message_tokens(
        self, chat: Chat, parts: list[Part], cache: WindowCache | None
    ) -> dict[int, int]:
        counts = {}
        for index in {part.message for part in parts}:
            text = "".join(part.get("text", "") for part in chat[index]["content"])
            counts[index] = len(self._model.tokenizer.encode(text, most=self._context, cache=cache))
        return counts

    def _by_turn(self, pieces: list[Any], parts: list[Part]) -> tuple[list[Part], dict[int, int]]:
        """Find the messages of a raw prompt's parts, which end at the model's end tokens.

        Return the parts with their messages' indices, and the tokens of each message's text.
        """
        turn_ends = self._model.info.eos_token_ids
        lengths = [0]
        placed = []
        for piece, part in zip_longest(pieces, parts):
            if isinstance(piece, str):
                piece = self._model.tokenizer.encode(piece, most=MOST_COUNTED)
            ends = [at for at, token in enumerate(piece) if token in turn_ends]
            if ends:
                lengths[-1] += ends[0]
                lengths.append(len(piece) - ends[-1] - 1)
            else:
                lengths[-1] += len(piece)
            if part:
                placed.append(msgspec.structs.replace(part, message=len(lengths) - 1))
        return placed, dict(enumerate(lengths))

    def _render_raw(
        self, prompt: RawPrompt, shaping: Shaping, keys: UnknownKeys, cache: WindowCache | None
    ) -> RenderedPrompt:
        given = checked(prompt.media, list[dict[str, Any]], "media")
        read = part_reader(keys)
        parts = [read(part, f"media[{index}]") for index, part in enumerate(given)]
        self.check_items((part.modality, part.where) for part in parts)
        pieces: list[Any] | None
        if isinstance(prompt.content, str):
            text = self._family.with_placeholders(prompt.content) if parts else prompt.content
            pieces = self._cut_text(text, parts)
        else:
            pieces = self._cut_ids(self._token_ids(prompt.content, "prompt", shaping), parts)
        if pieces is None:
            wanted = " ".join(self._family.placeholders[part.modality] for part in parts)
            raise InvalidRequestError(f"its placeholders must be {wanted[:200]}", "prompt")
        templated = checked(prompt.templated, bool, "templated")
        parts, message_tokens = self._by_turn(pieces, parts) if parts else ([], {})
        output_mode = OutputMode(raw=True, chat=templated)
        return self._rendered(pieces, parts, message_tokens, output_mode, shaping, cache)

    def _rendered(
        self,
        pieces: list[Any],
        parts: list[Part],
        message_tokens: dict[int, int],
        output_mode: OutputMode,
        shaping: Shaping,
        cache: WindowCache | None,
    ) -> RenderedPrompt:
        if shaping.add_special_tokens is None:  # a processor does, unlike a text model's template
            usual = output_mode.raw or bool(self._family.placeholders)
            shaping = msgspec.structs.replace(shaping, add_special_tokens=usual)
        tokens = self._encode(pieces, [""] * len(parts), shaping, cache)
        if not (tokens or parts or shaping.room.counting):
            raise InvalidRequestError("the prompt is empty", "prompt")
        shaping.check(len(tokens), exact=not parts)
        if parts:
            return RenderedPrompt(
                pieces, parts, [], len(tokens), message_tokens, output_mode, shaping
            )
        kept, _ = shaping.fit(tokens, [], self._model, output_mode.chat)
        return RenderedPrompt([], [], kept, len(tokens), {}, output_mode, shaping)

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

    def _encode(
        self, pieces: list[Any], expansions: list[str], shaping: Shaping, cache: WindowCache | None
    ) -> list[int]:
        encode = self._model.tokenizer.encode
        pairs = zip(expansions, pieces[1:], strict=True)
        if not isinstance(pieces[0], str):
            return [*pieces[0], *(token for text, ids in pairs for token in encode(text) + ids)]
        # Tokenised whole, as the end of an expansion can merge with the text that follows.
        text = pieces[0] + "".join(map("".join, pairs))
        # As in `transformers`: a processor adds the start token, unless the template wrote it.
        start = self._family.tokenizer.bos_token
        add_start = bool(shaping.add_special_tokens) and not (start and text.startswith(start))
        most = _COUNTED_PAST * self._context
        if shaping.keep is not None or shaping.room.counting:
            most = max(most, MOST_COUNTED)
        tokens = encode(text, add_start, most, cache)
        if len(tokens) > most and len(text) > WINDOW:  # The tokenizer may have stopped early.
            Room(self._context, least_reply=shaping.room.least_reply).check(len(tokens))
        return tokens

    def expand(
        self, rendered: RenderedPrompt, items: list[MediaItem], cache: WindowCache | None = None
    ) -> Prompt:
        shaping = rendered.shaping
        output_mode = rendered.output_mode
        if not items:
            return Prompt(rendered.tokens, [], output_mode)
        texts = [self._family.numbered(item.text, index) for index, item in enumerate(items)]
        tokens = self._encode(rendered.pieces, texts, shaping, cache)
        shaping.check(len(tokens), exact=True)
        marks = {*self._family.embedding_tokens.values(), *self._family.other_embedding_tokens}
        places = [at for at, token in enumerate(tokens) if token in marks]
        spans = self._place([(item.modality, item.tiles) for item in items], places, "messages")
        return Prompt(*shaping.fit(tokens, spans, self._model, output_mode.chat), output_mode)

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
            most = self._family.bidirectional_tokens if modality != "audio" else 0
            spans += [_span(tile, list(islice(places, tile.tokens)), most, where) for tile in tiles]
            spans[-1].ends_item = True
        return spans

    def sequences(
        self, prompt: Prompt, params: SamplingParams, n: int, salt: object, replies: Replies
    ) -> list[Sequence]:
        """Return one sequence for each of `n` choices."""
        model, length = self._model, len(prompt.tokens)
        room = self._context - length
        if cap := int(model.info.sampling.get("max_tokens", 0)):  # the operator's
            params = with_changes(params, max_tokens=min(cap, params.max_tokens or room))
        if (params.max_tokens or 0) > room:
            why = f"it has {length} tokens and asks for {params.max_tokens} more"
            raise ContextLengthError(Room(self._context).overflow(why), "max_tokens")
        params = with_defaults(params, {**model.info.sampling, "max_tokens": room})
        [shared] = self.alone(prompt, salt)
        choices = replies.to_prompt(shared.token_ids, prompt.output_mode, params, n)
        return [shared.as_choice(reply) for reply in choices]

    def _embeddable(self, prompt: Prompt) -> list[int]:
        """Return the prompt's tokens, once each is known to have a row in the embedding table.

        A tokenizer may have more tokens than that, such as Gemma 3's `<image_soft_token>`. Where
        media takes the place of such a token, any id will do.
        """
        vocab_size = self._model.info.vocab_size
        if max(prompt.tokens) < vocab_size:
            return prompt.tokens
        tokens = list(prompt.tokens)
        for span in prompt.spans:
            for position in span.positions:
                if tokens[position] >= vocab_size:
                    tokens[position] = 0
        if (unknown := max(tokens)) >= vocab_size:
            text = self._model.tokenizer.token_bytes(unknown).decode(errors="replace")
            message = f"the model has no embedding for its tokenizer's token {text[:100]!r}"
            raise InvalidRequestError(f"{message}; leave that out", "messages")
        return tokens

    def alone(self, prompt: Prompt, salt: object) -> list[Sequence]:
        """Return one sequence, which has no reply. Every prompt reaches the scheduler this way."""
        if self._family.needs_media and not prompt.spans:
            raise InvalidRequestError(self._family.needs_media, "messages")
        info = self._model.info
        root = content_hash((info.folder, salt)) if self._settings.enable_prefix_caching else None
        decoder = self._model.decoder
        assert decoder is not None
        sequence = build_sequence(
            self._embeddable(prompt),
            prompt.spans,
            root,
            info.eos_token_ids,
            decoder.longrope_threshold,
        )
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


def _span(tile: Tile, positions: list[int], bidirectional_tokens: int, where: str) -> Span:
    span = Span(
        tile.mm_hash, positions, tile, grid=tile.grid, bidirectional=bidirectional_tokens > 0
    )
    if (tile.grid or span.bidirectional) and positions[-1] - positions[0] >= tile.tokens:
        raise InvalidRequestError("the places of an image or a frame must be adjacent", where)
    if 0 < bidirectional_tokens < tile.tokens:
        raise InvalidRequestError(
            f"an image or a frame may have {bidirectional_tokens} tokens", where
        )
    if EMBEDDINGS in tile.tensors:
        span.set_embeddings(tile.tensors[EMBEDDINGS])
    return span

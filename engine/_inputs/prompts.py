"""Renders a prompt into the text that lies around its media parts. It runs in a text worker.

No media is loaded yet. `tokenization.py` puts each item's tokens in once it has been decoded.
"""

import re
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from engine._api.errors import InvalidRequestError, StartupError, checked
from engine._api.preprocessed import RawPrompt
from engine._api.settings import Modality, Settings
from engine._inputs.chat.content import Chat
from engine._inputs.chat.escaper import Escaper
from engine._inputs.chat.messages import read_messages
from engine._inputs.chat.page_expansion import expand_pages
from engine._inputs.chat.parts import Part, PartReader
from engine._inputs.chat.typed_placeholders import place_images
from engine._inputs.chat.unknown_keys import UnknownKeys
from engine._inputs.length.text_meter import MAX_COUNTED_LENGTH, TextMeter
from engine._inputs.length.truncation import Truncation
from engine._inputs.media.limits import check_media_limits
from engine._inputs.media.options import uses_audio_in_video
from engine._inputs.request import ValidatedRequest
from engine._inputs.retrieval import TextPair
from engine._inputs.templating.template import Template
from engine._inputs.tokenization import PromptTokenizer, RenderedPrompt, Segments
from engine._models.chat_formats import ChatFormat
from engine._models.loader import Model
from engine._models.long_text import WindowCache
from engine._outputs.replies import OutputMode


class _Text(msgspec.Struct, frozen=True, kw_only=True):
    """What any form of prompt is rendered to. Its fields become those of a `RenderedPrompt`."""

    segments: Segments
    output_mode: OutputMode
    parts: list[Part] = []
    message_tokens: dict[int, int] = {}
    ignored_fields: tuple[str, ...] = ()


class PromptRenderer:
    """Renders chats, raw prompts, and the pairs of a reranker that has its own template."""

    def __init__(
        self, model: Model, tokenizer: PromptTokenizer, settings: Settings, max_model_len: int
    ) -> None:
        self._model = model
        self._family = model.family
        self._placeholders = model.family.placeholders
        self._tokenizer = tokenizer
        self._settings = settings
        self._max_model_len = max_model_len
        # An adapter's template goes when the adapter does.
        self._templates = WeakKeyDictionary[ChatFormat, Template]()
        self.add_chat_format(model.chat_formats.base)
        self._escape: Callable[[str], str] = model.tokenizer.escape
        if settings.allow_special_tokens:
            self._escape = _media_token_escaper(model)
        elif model.family.typed_tokens:
            typed_tokens = model.tokenizer.specials(model.family.typed_tokens)
            self._escape = model.tokenizer.escaper(typed_tokens.values())
        try:
            defaults = settings.default_chat_template_kwargs
            template = self._templates[model.chat_formats.base]
            template.variables.check(defaults, "default_chat_template_kwargs")
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None

    def add_chat_format(self, chat_format: ChatFormat) -> None:
        """Compile a format's template, before any request uses it."""
        if chat_format not in self._templates:
            self._templates[chat_format] = Template(chat_format.family, chat_format.marks)

    def render(
        self,
        request: ValidatedRequest,
        truncation: Truncation,
        items_per_part: list[int] | None,
        reserved_bytes: int,
        cache: WindowCache | None,
    ) -> RenderedPrompt:
        """Render the prompt, and count the tokens of its text.

        Each media part of a chat gets one placeholder, or as many as `items_per_part` says. A long
        text raises `NeedsMemory`, unless `reserved_bytes` covers it.
        """
        meter = TextMeter(self._model.tokenizer, truncation, reserved_bytes)
        if isinstance(request.prompt, TextPair):
            text = self._render_pair(request.prompt, meter)
        elif isinstance(request.prompt, RawPrompt):
            with_audio = uses_audio_in_video(request.mm_processor_kwargs, self._settings)
            text = self._render_raw(request.prompt, meter, truncation, with_audio)
        else:
            text = self._render_chat(request, meter, items_per_part, cache)

        add_special_tokens = request.add_special_tokens
        if add_special_tokens is None:  # A processor adds them, unlike a text model's template.
            add_special_tokens = text.output_mode.raw or bool(self._placeholders)
        no_media = [""] * len(text.parts)
        token_ids = self._tokenizer.encode(
            text.segments, no_media, add_special_tokens, truncation, cache
        )
        num_text_tokens = len(token_ids)
        if not (token_ids or text.parts or truncation.budget.count_only):
            raise InvalidRequestError("the prompt is empty", "prompt")
        truncation.check(num_text_tokens, exact=not text.parts)

        # Only what the next stage needs is kept: the segments if there is media, or else the ids.
        if text.parts:
            segments = text.segments
            token_ids = []
        else:
            segments = []
            token_ids, _ = truncation.apply(token_ids, [], self._model, text.output_mode.chat)
        return RenderedPrompt(
            segments=segments,
            parts=text.parts,
            token_ids=token_ids,
            num_text_tokens=num_text_tokens,
            message_tokens=text.message_tokens,
            output_mode=text.output_mode,
            add_special_tokens=add_special_tokens,
            truncation=truncation,
            ignored_fields=text.ignored_fields,
        )

    def _render_chat(
        self,
        request: ValidatedRequest,
        meter: TextMeter,
        items_per_part: list[int] | None,
        cache: WindowCache | None,
    ) -> _Text:
        chat_format = self._model.chat_format(request.adapter)
        template = self._templates[chat_format]
        if request.tools:
            self._check_takes_tools(chat_format)

        keys = UnknownKeys()
        escape = Escaper(self._escape, meter.add)
        with_audio = uses_audio_in_video(request.mm_processor_kwargs, self._settings)
        try:
            chat, parts = read_messages(request.prompt, escape, keys, with_audio)
            tools = escape(request.tools) or None
            template_kwargs = escape(request.chat_template_kwargs)
        except RecursionError:
            raise InvalidRequestError("something is nested too deeply", "messages") from None
        meter.check_memory()
        self._check_media_limits(parts)
        if request.continue_final_message and not _ends_in_text(chat):
            raise InvalidRequestError("the last message must end in text", "continue_final_message")
        if items_per_part:
            chat, parts = expand_pages(chat, parts, items_per_part)
        if self._family.takes_typed_placeholders:
            chat = place_images(chat, self._escape(self._placeholders["image"]))

        # The caller's text is escaped, so each placeholder in the result was written for a part.
        def shows_all_media(text: str) -> bool:
            return _split_at_placeholders(text, parts, self._placeholders) is not None

        defaults = self._settings.default_chat_template_kwargs
        variables = template.variables.read(defaults, template_kwargs, request.reasoning_effort)
        text = template.render(
            chat,
            tools,
            shows_all_media,
            variables,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
        )
        meter.check_length(len(text))
        segments = _split_at_placeholders(text, parts, self._placeholders)
        if segments is None:
            raise InvalidRequestError("the model's chat template drops some media", "messages")

        ignored_fields = keys.ignored
        if template.variables.ignores(request.reasoning_effort):
            ignored_fields += ("reasoning_effort",)
        return _Text(
            segments=segments,
            output_mode=OutputMode(calls=bool(tools), continues=request.continue_final_message),
            parts=parts,
            message_tokens=self._count_message_tokens(chat, parts, cache),
            ignored_fields=ignored_fields,
        )

    def _check_takes_tools(self, chat_format: ChatFormat) -> None:
        """Refuse tools unless calls come in the model's format, which is the one that is parsed."""
        parsed_format = self._model.info.tool_call_format
        calls = chat_format.marks.calls
        if calls and calls.format != parsed_format:
            message = "the adapter's chat template writes calls unlike the model's; merge it"
            raise InvalidRequestError(message, "tools")
        if not parsed_format:
            raise InvalidRequestError("the model's chat template takes no tools", "tools")
        if not calls:
            raise InvalidRequestError("the adapter's chat template takes no tools", "tools")

    def _check_media_limits(self, parts: list[Part]) -> None:
        items = [(part.modality, part.where) for part in parts]
        check_media_limits(items, self._model, self._settings)

    def _count_message_tokens(
        self, chat: Chat, parts: list[Part], cache: WindowCache | None
    ) -> dict[int, int]:
        """Return the tokens in the text of each message that has media, by the message's index."""
        counts = {}
        for index in {part.message for part in parts}:
            text = "".join(part.get("text", "") for part in chat[index]["content"])
            token_ids = self._model.tokenizer.encode(text, most=self._max_model_len, cache=cache)
            counts[index] = len(token_ids)
        return counts

    def _render_pair(self, pair: TextPair, meter: TextMeter) -> _Text:
        """Write a query and a document with the reranker's own template."""
        escape = Escaper(self._escape, meter.add)
        chat = escape(pair.messages())
        meter.check_memory()
        processor = self._family.hf_processor
        text = processor.apply_chat_template(
            chat,
            chat_template=self._model.pair_template,
            add_generation_prompt=True,
            tokenize=False,
        )
        meter.check_length(len(text))
        return _Text(segments=[text], output_mode=OutputMode())

    def _render_raw(
        self, prompt: RawPrompt, meter: TextMeter, truncation: Truncation, with_audio: bool
    ) -> _Text:
        """Match the placeholders in a caller's own text or token ids to the prompt's media."""
        if isinstance(prompt.content, str):
            meter.add(len(prompt.content))
            meter.check_memory()

        keys = UnknownKeys()
        reader = PartReader(keys, with_audio)
        raw_parts = checked(prompt.media, list[dict[str, Any]], "media")
        parts = []
        for index, raw_part in enumerate(raw_parts):
            parts += reader.read(raw_part, f"media[{index}]")
        self._check_media_limits(parts)

        segments: Segments | None
        if isinstance(prompt.content, str):
            text = prompt.content
            if parts:
                text = self._family.with_placeholders(text)
            segments = _split_at_placeholders(text, parts, self._placeholders)
        else:
            token_ids = self._tokenizer.check_prompt_ids(prompt.content, "prompt", truncation)
            segments = self._split_token_ids(token_ids, parts)
        if segments is None:
            expected = " ".join(self._placeholders[part.modality] for part in parts)
            raise InvalidRequestError(f"its placeholders must be {expected[:200]}", "prompt")

        templated = checked(prompt.templated, bool, "templated")
        message_tokens: dict[int, int] = {}
        if parts:
            parts, message_tokens = self._find_messages(segments, parts)
        return _Text(
            segments=segments,
            output_mode=OutputMode(raw=True, chat=templated),
            parts=parts,
            message_tokens=message_tokens,
            ignored_fields=keys.ignored,
        )

    def _split_token_ids(self, token_ids: list[int], parts: list[Part]) -> list[list[int]] | None:
        """Return the ids around the placeholders, or None if those do not match the parts.

        A placeholder may be several tokens, so the ids are searched as a string of one character
        for each.
        """
        placeholders = {
            modality: _as_characters(self._model.tokenizer.encode(placeholder))
            for modality, placeholder in self._placeholders.items()
        }
        segments = _split_at_placeholders(_as_characters(token_ids), parts, placeholders)
        if segments is None:
            return None
        return [list(map(ord, segment)) for segment in segments]

    def _find_messages(
        self, segments: Segments, parts: list[Part]
    ) -> tuple[list[Part], dict[int, int]]:
        """Find the messages of a raw prompt's parts, which end at the model's end tokens.

        Return the parts with their messages' indices, and the tokens of each message's text.
        """
        eos_token_ids = self._model.info.eos_token_ids
        message_lengths = [0]
        numbered_parts = []
        for segment, part in zip_longest(segments, parts):
            token_ids = segment
            if isinstance(segment, str):
                token_ids = self._model.tokenizer.encode(segment, most=MAX_COUNTED_LENGTH)
            turn_ends = [index for index, token in enumerate(token_ids) if token in eos_token_ids]
            if turn_ends:  # Any messages between the first end and the last have no media.
                message_lengths[-1] += turn_ends[0]
                message_lengths.append(len(token_ids) - turn_ends[-1] - 1)
            else:
                message_lengths[-1] += len(token_ids)
            if part is not None:
                message_index = len(message_lengths) - 1
                numbered_parts.append(msgspec.structs.replace(part, message=message_index))
        return numbered_parts, dict(enumerate(message_lengths))


def _ends_in_text(chat: Chat) -> bool:
    last_message = chat[-1]
    return last_message["content"][-1]["type"] == "text" and "tool_calls" not in last_message


def _as_characters(token_ids: list[int]) -> str:
    return "".join(map(chr, token_ids))


def _split_at_placeholders(
    text: str, parts: list[Part], placeholders: Mapping[Modality, str]
) -> list[str] | None:
    """Return the text around the placeholders, or None if those do not match the parts."""
    if not parts:
        return [text]
    any_placeholder = "|".join(map(re.escape, placeholders.values()))
    # Because of the group, the result alternates between text and placeholders.
    split = re.split(f"({any_placeholder})", text)
    if split[1::2] != [placeholders[part.modality] for part in parts]:
        return None
    return split[::2]


def _media_token_escaper(model: Model) -> Callable[[str], str]:
    """Return a function that escapes only those special tokens that stand for media."""
    family = model.family
    media_token_ids = set(family.embedding_tokens.values())
    media_token_ids.update(family.other_embedding_tokens)
    for placeholder in family.placeholders.values():
        media_token_ids.update(model.tokenizer.encode(placeholder))
    return model.tokenizer.escaper(model.tokenizer.special_ids - media_token_ids)

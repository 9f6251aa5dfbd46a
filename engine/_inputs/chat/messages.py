"""Reads OpenAI-style messages into a plain chat and its media parts. It runs in a text worker."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from engine._api.errors import InvalidRequestError, checked
from engine._inputs.chat.call_results import with_results_in_order
from engine._inputs.chat.content import REASONING_KEYS, Chat, Content, Message, text_part
from engine._inputs.chat.escaper import Escaper
from engine._inputs.chat.file_headings import with_headings
from engine._inputs.chat.parts import Part, PartReader
from engine._inputs.chat.tool_calls import read_tool_calls
from engine._inputs.chat.unknown_keys import UnknownKeys

_NonEmptyList = Annotated[list[Any], msgspec.Meta(min_length=1)]
_ROLE_ALIASES = MappingProxyType({"developer": "system", "function": "tool"})


class _Message(msgspec.Struct):
    """The fields of a message as a caller sends it."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None  # This is the older form of one call.
    reasoning: Any = None
    reasoning_content: Any = None


def read_messages(
    messages: object, escape: Escaper, keys: UnknownKeys, use_audio_in_video: bool = False
) -> tuple[Chat, list[Part]]:
    """Return the chat and its media parts. Every value of the caller's goes through `escape`.

    Tool results are put in the order of their calls, and their media parts move with them.
    """
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    reader = _MessageReader(escape, keys, PartReader(keys, use_audio_in_video))
    chat: Chat = []
    parts_by_message_id: dict[int, list[Part]] = {}  # A message keeps its `id()` when it moves.
    for index, raw_message in enumerate(checked(messages, _NonEmptyList, "messages")):
        message, message_parts = reader.read(raw_message, f"messages[{index}]")
        chat.append(message)
        parts_by_message_id[id(message)] = message_parts

    ordered = with_results_in_order(chat)
    parts = []
    for index, message in enumerate(ordered):
        for part in parts_by_message_id.get(id(message), ()):
            parts.append(replace(part, message=index))

    # A chat's only file needs no name, and OCR models expect their prompt to the letter.
    images = [part for part in parts if part.modality == "image"]
    if len(images) > 1:
        for message in chat:
            _show_filenames(message, parts_by_message_id[id(message)], escape)
    return ordered, parts


def _show_filenames(message: Message, parts: list[Part], escape: Callable[[str], str]) -> None:
    """Give each of a message's images a heading, in place, if any of them has a file name."""
    filenames = [part.filename for part in parts if part.modality == "image"]
    if any(filenames):
        message["content"] = with_headings(message["content"], map(escape, filenames))


class _MessageReader:
    """Checks and escapes the messages of one chat in turn."""

    def __init__(self, escape: Escaper, keys: UnknownKeys, part_reader: PartReader) -> None:
        self._escape = escape
        self._keys = keys
        self._part_reader = part_reader

    def read(self, raw_message: object, where: str) -> tuple[Message, list[Part]]:
        """Return a message as a template takes it, and its media parts."""
        fields: _Message = checked(raw_message, _Message, where)
        raw_fields = checked(raw_message, dict[str, Any], where)
        self._keys.check(raw_fields, _Message.__struct_fields__, where)
        if fields.role == "user" and fields.content is None:
            raise InvalidRequestError("a user's message needs content", f"{where}.content")

        content, parts = self._read_content(fields, where)
        message: Message = {"role": _ROLE_ALIASES.get(fields.role, fields.role), "content": content}
        if fields.name:
            message["name"] = self._escape(fields.name)
        if fields.tool_call_id:
            message["tool_call_id"] = self._escape(fields.tool_call_id)
        calls = read_tool_calls(fields.tool_calls, fields.function_call, where, self._keys)
        escaped_calls = [self._escape(call) for call in calls]
        if escaped_calls:
            message["tool_calls"] = escaped_calls
        reasoning = self._read_reasoning(fields, where)
        if reasoning:
            message |= dict.fromkeys(REASONING_KEYS, self._escape(reasoning))
        return message, parts

    def _read_content(self, fields: _Message, where: str) -> tuple[Content, list[Part]]:
        """Return a message's content, with any refusal as its last text, and its media parts."""
        raw_parts = fields.content or ""
        if isinstance(raw_parts, str):
            raw_parts = [text_part(raw_parts)]
        content: Content = []
        media_parts = []
        for index, raw_part in enumerate(raw_parts):
            part_path = f"{where}.content[{index}]"
            if raw_part.get("type") in ("text", "refusal"):
                content.append(text_part(self._read_text(raw_part, part_path)))
                continue
            for part in self._part_reader.read(raw_part, part_path):
                media_parts.append(part)
                # Some templates know a media part by its type, and others by a key.
                content.append({"type": part.modality, part.modality: ""})
        if fields.refusal:
            if not fields.content:
                content.clear()  # The refusal takes the place of the empty text.
            content.append(text_part(self._escape(fields.refusal)))
        return content, media_parts

    def _read_text(self, raw_part: dict[str, Any], where: str) -> str:
        """Return the escaped string of a `text` or a `refusal` part."""
        part_type = raw_part["type"]
        if not isinstance(raw_part.get(part_type), str):
            raise InvalidRequestError(f"a {part_type} part needs a string, {part_type}", where)
        self._keys.check(raw_part, ("type", part_type), where)
        text: str = self._escape(raw_part[part_type])
        return text

    def _read_reasoning(self, fields: _Message, where: str) -> str:
        """Return a message's reasoning under either of its names. Only a string has an effect."""
        reasoning = ""
        for key in REASONING_KEYS:
            value = getattr(fields, key)
            if isinstance(value, str):
                reasoning = reasoning or value
            elif value:
                self._keys.ignore(where, key)
        return reasoning

"""Reads OpenAI-style messages into what a chat template takes, and the media parts in order."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec

from engine._api.encoded import structure_of
from engine._api.errors import InvalidRequestError, checked
from engine._api.settings import Modality

Detail = Literal["auto", "low", "high"] | None

_MAX_ARGUMENTS = 1 << 18  # characters of a call that are parsed, which holds the GIL
# Qwen's own tools read these from a part. They would change the output, so none is passed over.
_PART_OPTIONS = frozenset(
    {"min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"}
    | {"nframes", "num_frames", "min_frames", "max_frames", "video_start", "video_end"}
)
_MODALITIES: Mapping[str, Modality] = MappingProxyType(
    {
        "image_url": "image",
        "image": "image",
        "video_url": "video",
        "video": "video",
        "audio_url": "audio",
        "input_audio": "audio",
        "audio": "audio",
    }
)


class Part(msgspec.Struct, frozen=True):
    """A media part. `where` names it in errors."""

    modality: Modality
    source: Any
    where: str
    low_detail: bool = False
    embedded: bool = False  # the source is an `Encoded`, or its bytes
    fps: float | None = None  # at which a video is sampled, or its frames were


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: None = None  # the old form is refused, not dropped


class _Url(msgspec.Struct):
    url: Any
    detail: Detail = None


def read_part(part: Mapping[str, Any], where: str) -> Part:
    kind = checked(part.get("type"), str, f"{where}.type")
    if kind == "image_embeds":
        source = part.get(kind)
        modality = structure_of(source, where).modality
        source = f"data:;base64,{source}" if isinstance(source, str) else source
        return Part(modality, source, where, embedded=True)
    if kind not in _MODALITIES:
        kinds = ", ".join(["text", *_MODALITIES, "image_embeds"])
        raise InvalidRequestError(f"unknown part type {kind[:40]!r}; the types are {kinds}", where)
    source, detail = part.get(kind), checked(part.get("detail"), Detail, f"{where}.detail")
    if kind == "input_audio":
        audio = checked(source, dict[str, Any], f"{where}.{kind}")
        source = "data:;base64," + checked(audio.get("data"), str, f"{where}.{kind}.data")
    elif kind.endswith("_url") and isinstance(source, dict):
        url: _Url = checked(source, _Url, f"{where}.{kind}")
        source, detail = url.url, url.detail or detail
    if source is None:
        raise InvalidRequestError(f"a part of type {kind} needs a field {kind}", where)
    given = {**part, **part[kind]} if isinstance(part[kind], dict) else part
    if options := given.keys() & _PART_OPTIONS:
        message = "set this in the request's mm_processor_kwargs or media_io_kwargs"
        raise InvalidRequestError(message, f"{where}.{min(options)}")
    rate = Annotated[float, msgspec.Meta(ge=1e-3, le=1e3)] | None
    fps = checked(given.get("fps"), rate, f"{where}.fps")
    return Part(_MODALITIES[kind], source, where, detail == "low", fps=fps)


def read_messages(
    messages: object, escape: Callable[[str], str], as_parts: bool
) -> tuple[list[dict[str, Any]], list[Part]]:
    """Every string of the caller's goes through `escape`.

    A vision model's template takes content `as_parts`; a text model's takes one string.
    """
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    expected = Annotated[list[_Message], msgspec.Meta(min_length=1)]
    chat, parts = [], []
    for index, message in enumerate(checked(messages, expected, "messages")):
        content = []
        given = message.content or ""
        if isinstance(given, str):
            given = [{"type": "text", "text": given}]
        for number, part in enumerate(given):
            where = f"messages[{index}].content[{number}]"
            if part.get("type") == "text":
                text = part.get("text")
                if not isinstance(text, str):
                    raise InvalidRequestError("a text part needs a string, text", where)
                content.append({"type": "text", "text": escape(text)})
            else:
                parts.append(read_part(part, where))
                # Some templates go by the type, others by a key.
                content.append({"type": parts[-1].modality, parts[-1].modality: ""})
        extras: dict[str, Any] = {"name": message.name, "tool_call_id": message.tool_call_id}
        extras["tool_calls"] = [_with_arguments(call) for call in message.tool_calls or ()]
        chat.append(
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": content if as_parts else "\n".join(p.get("text", "") for p in content),
                **{name: escape_all(value, escape) for name, value in extras.items() if value},
            }
        )
    return chat, parts


def media_to_user(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that shows only a user's media: the rest follows its message, as a user's."""
    moved = []
    for message in chat:
        media = [part for part in message["content"] if part["type"] != "text"]
        if message["role"] == "user" or not media:
            moved.append(message)
        else:
            texts = [part for part in message["content"] if part["type"] == "text"]
            moved += [message | {"content": texts}, {"role": "user", "content": media}]
    return moved


def plain_unless_user(message: dict[str, Any]) -> dict[str, Any]:
    """Given parts in other roles, some templates drop all but the first, or print them as JSON."""
    if message["role"] == "user" or any(part["type"] != "text" for part in message["content"]):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def _with_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's arguments are a string of JSON; templates expect the object."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        function = call["function"]
        if len(text := function["arguments"]) <= _MAX_ARGUMENTS:
            return call | {"function": function | {"arguments": json.loads(text)}}
    return call


def escape_all(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {escape_all(k, escape): escape_all(v, escape) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [escape_all(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value

"""Reads OpenAI-style messages into a plain chat, and its media parts in order."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec

from engine._api.encoded import structure_of
from engine._api.errors import InvalidRequestError, checked
from engine._api.settings import Modality
from engine._inputs.frame_sampling import Rate
from engine._inputs.page_ranges import Ranges, read_ranges

Detail = Literal["auto", "low", "high", "original"] | None
Chat = list[dict[str, Any]]  # each message's content is a list of parts

MAX_FRAMES = 2048  # in one request, that each have a source to load
_MAX_NAME = 4096  # characters of a call's name, which a template may print for each result
_INDENT = 4  # characters for each level of a value, as some templates print JSON
_MAX_ARGUMENTS = 1 << 18  # characters of a call that are parsed, which holds the GIL
_MODALITIES: Mapping[str, Modality] = MappingProxyType(
    {
        "image_url": "image",
        "image": "image",
        "file": "image",  # a PDF or a TIFF is an image for each page, however it is sent
        "video_url": "video",
        "video": "video",
        "audio_url": "audio",
        "input_audio": "audio",
        "audio": "audio",
    }
)
_ROLES = MappingProxyType({"developer": "system", "function": "tool"})
_URL = re.compile(r"\s{0,64}(data|https?):", re.I)
_STILLS = re.compile(r"\s{0,64}data:video/(jpe?g|png);base64,", re.I)

# Keys that ask for nothing: clients' own notes, and what they copy from an earlier reply.
_NOTES = frozenset(
    {"id", "uuid", "index", "type", "status", "metadata", "timestamp", "created_at", "createdAt"}
    | {"cache_control", "prompt_cache_breakpoint", "provider_specific_fields", "extra_content"}
    | {"annotations", "citations", "logprobs", "parsed", "parsed_arguments", "phase"}
    | {"weight", "sender", "tool_name", "additional_kwargs", "extras"}
    | {"format", "mime_type", "media_type", "filename"}  # decoders go by the content
)
_THOUGHTS = ("reasoning_details", "thinking_blocks")  # proxies send these beside the plain text
_REASONING = ("reasoning", "reasoning_content")
# Qwen's own tools read these from a part.
_PART_OPTIONS = frozenset(
    {"min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"}
    | {"nframes", "num_frames", "min_frames", "max_frames", "video_start", "video_end"}
)


class Part(msgspec.Struct, frozen=True):
    """A media part. `where` names it in errors."""

    modality: Modality
    source: Any
    where: str
    low_detail: bool = False
    embedded: bool = False  # the source is an `Encoded`, or its bytes
    fps: float | None = None  # at which a video is sampled, or its frames were
    number: int = 0  # of a video, among its prompt's videos
    pages: Ranges = ()
    is_file: bool = False
    message: int = 0  # the index of the message that holds it

    def frames(self) -> "list[Part]":
        """The pictures of a video, if it is a list of them and some have to be loaded."""
        if self.modality != "video" or not isinstance(self.source, list | tuple):
            return []
        if not any(isinstance(frame, str | Path) for frame in self.source):
            return []
        if len(self.source) > MAX_FRAMES:
            raise _too_many_frames(self.where)
        return [Part("image", frame, f"{self.where}[{n}]") for n, frame in enumerate(self.source)]


class _Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(max_length=_MAX_NAME)]
    arguments: str | dict[str, Any] | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None  # the older form of one call
    reasoning: Any = None
    reasoning_content: Any = None


def _expect_only(given: Mapping[str, Any], known: Collection[str], where: str) -> None:
    """Refuse a key that would be passed over, unless it is empty or only a note."""
    for key, value in given.items():
        empty = value is None or (isinstance(value, str | list | dict | bool) and not value)
        if key in known or key in _NOTES or empty:
            continue
        key = str(key)[:40]
        if key in _PART_OPTIONS:
            message = "set this in the request's mm_processor_kwargs or media_io_kwargs"
        elif near := difflib.get_close_matches(key, known, 1, cutoff=0.7):
            message = f"this key is not supported; did you mean {near[0]}?"
        elif key.removesuffix("s") in (*_MODALITIES, "text"):
            message = "each text, image, video or sound must be a part of its own in content"
        else:
            message = "this key is not supported"
        raise InvalidRequestError(message, f"{where}.{key}")


def read_part(part: Mapping[str, Any], where: str) -> Part:
    kind = checked(part.get("type"), str, f"{where}.type")
    if kind not in (*_MODALITIES, "image_embeds"):
        kinds = ", ".join(["text", *_MODALITIES, "image_embeds"])
        raise InvalidRequestError(f"unknown part type {kind[:40]!r}; the types are {kinds}", where)
    if (source := part.get(kind)) is None and kind in _MODALITIES:
        raise InvalidRequestError(f"a part of type {kind} needs a field {kind}", where)
    options = ("detail", "fps", *(["pages"] if _MODALITIES.get(kind) == "image" else []))
    _expect_only(part, (kind, *options), where)
    if kind == "image_embeds":
        modality = structure_of(source, where).modality
        source = f"data:;base64,{source}" if isinstance(source, str) else source
        return Part(modality, source, where, embedded=True)

    detail, fps = checked(part.get("detail"), Detail, f"{where}.detail"), part.get("fps")
    pages, inside = read_ranges(part.get("pages"), f"{where}.pages"), f"{where}.{kind}"
    if kind == "input_audio":
        audio = checked(source, dict[str, Any], inside)
        _expect_only(audio, ("data",), inside)
        source = _as_url(checked(audio.get("data"), str, f"{inside}.data"))
    elif kind.endswith(("_url", "file")) and isinstance(source, dict):
        source = _file_as_url(source, inside) if kind == "file" else source
        _expect_only(source, ("url", *options), inside)
        pages = read_ranges(source.get("pages"), f"{inside}.pages") or pages
        detail = checked(source.get("detail"), Detail, f"{inside}.detail") or detail
        fps = fps if source.get("fps") is None else source["fps"]
        if (source := source.get("url")) is None:
            raise InvalidRequestError("it needs a field url", inside)
    if _MODALITIES[kind] == "video" and isinstance(source, str):
        source = _stills(source, where) or source
    fps = checked(fps, Rate | None, f"{where}.fps")
    low, is_file = detail == "low", kind == "file"
    return Part(_MODALITIES[kind], source, where, low, fps=fps, pages=pages, is_file=is_file)


def _as_url(data: Any) -> Any:
    return f"data:;base64,{data}" if isinstance(data, str) and not _URL.match(data) else data


def _file_as_url(file: dict[str, Any], where: str) -> dict[str, Any]:
    if file.get("file_id"):
        raise InvalidRequestError("no files are stored here; send file_data or a URL", where)
    _expect_only(file, ("file_data", "url", "detail", "pages"), where)
    sources = [_as_url(file.get("file_data")), file.get("url")]
    if len(given := [source for source in sources if source is not None]) != 1:
        raise InvalidRequestError("it needs either file_data or a URL", where)
    return {"url": given[0], "detail": file.get("detail"), "pages": file.get("pages")}


def _stills(uri: str, where: str) -> list[str]:
    """A data URI for each frame of `data:video/jpeg;base64,A,B`. Nothing, for any other source."""
    if not (header := _STILLS.match(uri)):
        return []
    frames, start = list[str](), header.end()
    while start < len(uri):  # frame by frame, which neither copies the whole nor holds the GIL
        if len(frames) == MAX_FRAMES:
            raise _too_many_frames(where)
        end = comma if (comma := uri.find(",", start)) >= 0 else len(uri)
        frames.append(f"data:;base64,{uri[start:end]}")
        start = end + 1
    return frames


def _too_many_frames(where: str) -> InvalidRequestError:
    return InvalidRequestError(f"a request may list {MAX_FRAMES:,} frames", where)


def part_reader() -> Callable[[Mapping[str, Any], str], Part]:
    """As `read_part`, for the parts of one prompt in turn."""
    videos, frames = count(), 0

    def read(given: Mapping[str, Any], where: str) -> Part:
        nonlocal frames
        part = read_part(given, where)
        if part.modality != "video":
            return part
        if (frames := frames + len(part.frames())) > MAX_FRAMES:
            raise _too_many_frames(where)
        return msgspec.structs.replace(part, number=next(videos))

    return read


class Escaper:
    """Escapes a caller's strings. It first tells `count` how long each value may be as text."""

    def __init__(self, escape: Callable[[str], str], count: Callable[[int], None]) -> None:
        self._escape = escape
        self._count = count

    def __call__(self, value: Any, depth: int = 0) -> Any:
        indent = _INDENT * depth
        if isinstance(value, str):
            self._count(indent + len(value))
            return self._escape(value)
        digits = value.bit_length() // 3 if isinstance(value, int) else 0
        self._count(indent + digits)
        if isinstance(value, dict):
            return {self(key): self(inner, depth + 1) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self(item, depth + 1) for item in value]
        return value


def read_messages(messages: object, escape: Escaper) -> tuple[Chat, list[Part]]:
    """Return the chat and its media parts. Every value of the caller's goes through `escape`."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    expected = Annotated[list[Any], msgspec.Meta(min_length=1)]
    chat, parts, read = [], [], part_reader()
    for index, given in enumerate(checked(messages, expected, "messages")):
        where = f"messages[{index}]"
        message = _read_message(given, where)
        if isinstance(pieces := message.content or "", str):
            pieces = [{"type": "text", "text": pieces}]
        content = []
        for number, part in enumerate(pieces):
            place = f"{where}.content[{number}]"
            if (kind := part.get("type")) in ("text", "refusal"):
                if not isinstance(part.get(kind), str):
                    raise InvalidRequestError(f"a {kind} part needs a string, {kind}", place)
                _expect_only(part, (kind,), place)
                content.append({"type": "text", "text": escape(part[kind])})
            else:
                parts.append(msgspec.structs.replace(read(part, place), message=index))
                # Some templates go by the type, others by a key.
                content.append({"type": parts[-1].modality, parts[-1].modality: ""})
        if message.refusal:
            refusal = {"type": "text", "text": escape(message.refusal)}
            content = [*content, refusal] if message.content else [refusal]
        names = {"name": message.name, "tool_call_id": message.tool_call_id}
        extras = {name: escape(value) for name, value in names.items() if value}
        thoughts = (message.reasoning, message.reasoning_content)  # templates read either
        thought = next((each for each in thoughts if each and isinstance(each, str)), None)
        if calls := [escape(call) for call in _calls(message, where)]:
            extras["tool_calls"] = calls
        chat.append(
            {
                "role": _ROLES.get(message.role, message.role),
                "content": content,
                **extras,
                **dict.fromkeys(_REASONING if thought else (), thought and escape(thought)),
            }
        )
    return chat, parts


def with_places(chat: Chat, parts: list[Part], places: Sequence[int]) -> tuple[Chat, list[Part]]:
    """With each media part as many times as it has `places`: one for each of its pages."""
    counts = iter(places)

    def repeated(content: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [p for p in content for _ in range(1 if p["type"] == "text" else next(counts))]

    return (
        [message | {"content": repeated(message["content"])} for message in chat],
        [part for part, times in zip(parts, places, strict=True) for _ in range(times)],
    )


def _read_message(given: object, where: str) -> _Message:
    message: _Message = checked(given, _Message, where)
    _expect_only(
        checked(given, dict[str, Any], where), _Message.__struct_fields__ + _THOUGHTS, where
    )
    if message.role == "user" and message.content is None:
        raise InvalidRequestError("a user's message needs content", f"{where}.content")
    return message


def _calls(message: _Message, where: str) -> Iterator[dict[str, Any]]:
    """Yield the calls one by one, so that each is measured before the next is parsed."""
    for number, call in enumerate(message.tool_calls or ()):
        place = f"{where}.tool_calls[{number}]"
        checked(call.get("type"), Literal["function"] | None, f"{place}.type")
        if "name" in call and "function" not in call:  # as `transformers` also takes it
            function = _function(call, place)
        else:
            _expect_only(call, ("function",), place)
            function = _function(call.get("function"), f"{place}.function")
        id_ = checked(call.get("id"), str | None, f"{place}.id")
        yield {**({"id": id_} if id_ else {}), "type": "function", "function": function}
    if message.function_call:
        function = _function(message.function_call, f"{where}.function_call")
        yield {"type": "function", "function": function}


def _function(given: Any, where: str) -> dict[str, Any]:
    """OpenAI's arguments are a string of JSON; templates expect the object."""
    function: _Function = checked(given, _Function, where)
    _expect_only(given, _Function.__struct_fields__, where)
    arguments = function.arguments or {}
    if isinstance(arguments, str) and len(arguments) <= _MAX_ARGUMENTS:
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"name": function.name, "arguments": arguments}

"""Reads OpenAI-style messages into a plain chat, and its media parts in order."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, repeat
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec

from engine._api.encoded import structure_of
from engine._api.errors import InvalidRequestError, checked
from engine._api.settings import Modality
from engine._inputs.chat.call_results import with_results_in_order
from engine._inputs.chat.file_headings import run_together, with_headings
from engine._inputs.chat.page_ranges import Ranges, read_ranges
from engine._inputs.chat.unknown_keys import UnknownKeys

Detail = Literal["auto", "low", "high", "original"] | None
Rate = Annotated[float, msgspec.Meta(ge=1e-3, le=1e3)]
Chat = list[dict[str, Any]]  # each message's content is a list of parts

MAX_FRAMES = 2048  # in one request, that each have a source to load
_MAX_NAME = 4096  # characters of a call's name, which a template may print for each result
_MAX_FILENAME = 1024  # characters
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

_CALL_KEYS = ("id", "type", "index")
_REASONING = ("reasoning", "reasoning_content")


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
    filename: str = ""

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


def read_part(part: Mapping[str, Any], where: str, keys: UnknownKeys) -> Part:
    kind = checked(part.get("type"), str, f"{where}.type")
    if kind not in (*_MODALITIES, "image_embeds"):
        kinds = ", ".join(["text", *_MODALITIES, "image_embeds"])
        raise InvalidRequestError(f"unknown part type {kind[:40]!r}; the types are {kinds}", where)
    if (source := part.get(kind)) is None and kind in _MODALITIES:
        raise InvalidRequestError(f"a part of type {kind} needs a field {kind}", where)
    options = ("detail", "fps", *(["pages"] if _MODALITIES.get(kind) == "image" else []))
    names = ["filename"] if kind == "file" else []
    keys.check(part, ("type", kind, *options, *names), where)
    if kind == "image_embeds":
        modality = structure_of(source, where).modality
        source = f"data:;base64,{source}" if isinstance(source, str) else source
        return Part(modality, source, where, embedded=True)

    detail, fps = checked(part.get("detail"), Detail, f"{where}.detail"), part.get("fps")
    pages, inside = read_ranges(part.get("pages"), f"{where}.pages"), f"{where}.{kind}"
    filename = _filename(part, where) if kind == "file" else ""
    if kind == "file" and isinstance(source, dict):
        filename = _filename(source, inside) or filename
    if kind == "input_audio":
        audio = checked(source, dict[str, Any], inside)
        keys.check(audio, ("data", "format"), inside)  # Decoders go by the content.
        source = _as_url(checked(audio.get("data"), str, f"{inside}.data"))
    elif kind.endswith(("_url", "file")) and isinstance(source, dict):
        source = _file_as_url(source, inside, keys) if kind == "file" else source
        keys.check(source, ("url", *options), inside)
        pages = read_ranges(source.get("pages"), f"{inside}.pages") or pages
        detail = checked(source.get("detail"), Detail, f"{inside}.detail") or detail
        fps = fps if source.get("fps") is None else source["fps"]
        if (source := source.get("url")) is None:
            raise InvalidRequestError("it needs a field url", inside)
    if _MODALITIES[kind] == "video" and isinstance(source, str):
        source = _stills(source, where) or source
    fps = checked(fps, Rate | None, f"{where}.fps")
    low, is_file = detail == "low", kind == "file"
    return Part(
        _MODALITIES[kind],
        source,
        where,
        low,
        fps=fps,
        pages=pages,
        is_file=is_file,
        filename=filename,
    )


def _filename(holder: Mapping[str, Any], where: str) -> str:
    """Return the name on one line, or nothing if there is none."""
    expected = Annotated[str, msgspec.Meta(max_length=_MAX_FILENAME)] | None
    name: str | None = checked(holder.get("filename"), expected, f"{where}.filename")
    return " ".join((name or "").split())


def _as_url(data: Any) -> Any:
    return f"data:;base64,{data}" if isinstance(data, str) and not _URL.match(data) else data


def _file_as_url(file: dict[str, Any], where: str, keys: UnknownKeys) -> dict[str, Any]:
    if file.get("file_id"):
        raise InvalidRequestError("no files are stored here; send file_data or a URL", where)
    keys.check(file, ("file_data", "url", "filename", "detail", "pages"), where)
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


def part_reader(keys: UnknownKeys) -> Callable[[Mapping[str, Any], str], Part]:
    """As `read_part`, for the parts of one prompt in turn."""
    videos, frames = count(), 0

    def read(given: Mapping[str, Any], where: str) -> Part:
        nonlocal frames
        part = read_part(given, where, keys)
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


def read_messages(messages: object, escape: Escaper, keys: UnknownKeys) -> tuple[Chat, list[Part]]:
    """Return the chat and its media parts. Every value of the caller's goes through `escape`.

    Results are put in the order of their calls, and their media parts move with them.
    """
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    expected = Annotated[list[Any], msgspec.Meta(min_length=1)]
    read = part_reader(keys)
    chat: Chat = []
    media: dict[int, list[Part]] = {}  # by the identity of their message
    for index, given in enumerate(checked(messages, expected, "messages")):
        where = f"messages[{index}]"
        message = _read_message(given, where, keys)
        content, own_parts = _read_content(message, where, escape, keys, read)
        extras = _read_extras(message, where, escape, keys)
        chat.append({"role": _ROLES.get(message.role, message.role), "content": content, **extras})
        media[id(chat[-1])] = own_parts
    ordered = with_results_in_order(chat)
    parts = [
        msgspec.structs.replace(part, message=index)
        for index, each in enumerate(ordered)
        for part in media.get(id(each), ())
    ]
    # A chat's only file needs no name, and OCR models expect their prompt to the letter.
    if sum(part.modality == "image" for part in parts) > 1:
        for each in chat:
            names = [part.filename for part in media[id(each)] if part.modality == "image"]
            if any(names):
                each["content"] = with_headings(each["content"], map(escape, names))
    return ordered, parts


def _read_content(
    message: _Message,
    where: str,
    escape: Escaper,
    keys: UnknownKeys,
    read: Callable[[Mapping[str, Any], str], Part],
) -> tuple[list[dict[str, Any]], list[Part]]:
    """Return a message's content as a template takes it, and its media parts."""
    pieces = message.content or ""
    if isinstance(pieces, str):
        pieces = [{"type": "text", "text": pieces}]
    content = []
    parts = []
    for number, part in enumerate(pieces):
        place = f"{where}.content[{number}]"
        kind = part.get("type")
        if kind in ("text", "refusal"):
            if not isinstance(part.get(kind), str):
                raise InvalidRequestError(f"a {kind} part needs a string, {kind}", place)
            keys.check(part, ("type", kind), place)
            content.append({"type": "text", "text": escape(part[kind])})
        else:
            parts.append(read(part, place))
            # Some templates go by the type, others by a key.
            content.append({"type": parts[-1].modality, parts[-1].modality: ""})
    if message.refusal:
        refusal = {"type": "text", "text": escape(message.refusal)}
        content = [*content, refusal] if message.content else [refusal]
    return content, parts


def _read_extras(
    message: _Message, where: str, escape: Escaper, keys: UnknownKeys
) -> dict[str, Any]:
    """Return what a message has besides its role and its content."""
    names = {"name": message.name, "tool_call_id": message.tool_call_id}
    extras = {name: escape(value) for name, value in names.items() if value}
    calls = [escape(call) for call in _calls(message, where, keys)]
    if calls:
        extras["tool_calls"] = calls
    thought = ""
    for key in _REASONING:
        value = getattr(message, key)
        if isinstance(value, str):
            thought = thought or value
        elif value:
            keys.ignore(where, key)
    if thought:
        extras |= dict.fromkeys(_REASONING, escape(thought))  # templates read either
    return extras


def with_places(chat: Chat, parts: list[Part], places: Sequence[int]) -> tuple[Chat, list[Part]]:
    """Repeat each media part as many times as it has `places`: once for each of its pages.

    Where the pages of two documents would run together, each file of that message gets a heading.
    """
    placed = iter(zip(parts, places, strict=True))

    def repeated(content: list[dict[str, Any]]) -> list[dict[str, Any]]:
        media = [next(placed) for part in content if part["type"] != "text"]
        documents = [pages if part.is_file or pages > 1 else 0 for part, pages in media]
        if run_together(content, documents):
            content = with_headings(content, repeat(""))
        counts = (pages for _, pages in media)
        return [p for p in content for _ in range(1 if p["type"] == "text" else next(counts))]

    return (
        [message | {"content": repeated(message["content"])} for message in chat],
        [part for part, times in zip(parts, places, strict=True) for _ in range(times)],
    )


def _read_message(given: object, where: str, keys: UnknownKeys) -> _Message:
    message: _Message = checked(given, _Message, where)
    keys.check(checked(given, dict[str, Any], where), _Message.__struct_fields__, where)
    if message.role == "user" and message.content is None:
        raise InvalidRequestError("a user's message needs content", f"{where}.content")
    return message


def _calls(message: _Message, where: str, keys: UnknownKeys) -> Iterator[dict[str, Any]]:
    """Yield the calls one by one, so that each is measured before the next is parsed."""
    for number, call in enumerate(message.tool_calls or ()):
        place = f"{where}.tool_calls[{number}]"
        checked(call.get("type"), Literal["function"] | None, f"{place}.type")
        if "name" in call and "function" not in call:  # as `transformers` also takes it
            function = _function(call, place, keys, beside=_CALL_KEYS)
        else:
            keys.check(call, ("function", *_CALL_KEYS), place)
            function = _function(call.get("function"), f"{place}.function", keys)
        id_ = checked(call.get("id"), str | None, f"{place}.id")
        yield {**({"id": id_} if id_ else {}), "type": "function", "function": function}
    if message.function_call:
        function = _function(message.function_call, f"{where}.function_call", keys)
        yield {"type": "function", "function": function}


def _function(
    given: Any, where: str, keys: UnknownKeys, beside: Sequence[str] = ()
) -> dict[str, Any]:
    """OpenAI's arguments are a string of JSON; templates expect the object."""
    function: _Function = checked(given, _Function, where)
    keys.check(given, (*_Function.__struct_fields__, *beside), where)
    arguments = function.arguments or {}
    if isinstance(arguments, str) and len(arguments) <= _MAX_ARGUMENTS:
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"name": function.name, "arguments": arguments}

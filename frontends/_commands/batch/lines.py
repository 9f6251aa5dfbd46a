"""Reads the lines of a batch file, however it was saved."""

import codecs
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, TextIO

import msgspec

from engine import InvalidRequestError, Settings, StartupError, ignored_fields
from frontends._openai import LOOKUPS, READERS
from frontends._openai.fields import Json
from frontends._server.errors import typed
from frontends._server.json_gauge import JsonGauge
from media import content_hash

_PIECE = 1 << 20  # characters read or measured at a time


class Line(msgspec.Struct, frozen=True):
    """A request, or the `problem` that keeps the line from being one.

    A request's `id` comes from its content, so a later run knows whether it has been answered.
    """

    id: str
    number: int
    size: int  # in memory
    custom_id: str | None = None
    url: str = ""
    body: Json = {}
    problem: str | None = None
    ignored: Sequence[str] = ()  # its unknown keys beside `body`


class _Request(msgspec.Struct, frozen=True):
    custom_id: Annotated[str, msgspec.Meta(min_length=1)]
    url: str
    body: Json
    method: Literal["POST"] = "POST"


def read_lines(path: Path, settings: Settings) -> Generator[Line]:
    """A line has the limits of an HTTP body."""
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's `>`
    seen: dict[str, int] = {}
    copies: Counter[str] = Counter()
    with path.open(encoding="utf-16" if wide else "utf-8", errors="surrogateescape") as file:
        try:
            for number, text in enumerate(_cut_lines(file, settings.max_body_bytes), 1):
                if text:
                    copies[digest := content_hash(text)] += 1
                    yield _parse(text, number, f"{digest} {copies[digest]}", seen, settings)
        except UnicodeError:
            raise StartupError(f"{path} starts as UTF-16, but does not go on so") from None


def _cut_lines(file: TextIO, most: int) -> Iterator[str]:
    """Of a line with more than `most` characters, only enough is kept to show that."""
    while text := file.readline(most + _PIECE):
        rest, whole = text, len(text) < most + _PIECE
        while rest and not rest.endswith("\n"):
            rest = file.readline(_PIECE)
        # Files that were joined have a byte order mark in the middle too.
        text = text.lstrip("\ufeff").strip() if whole else text
        del rest
        yield text


def _measure(text: str, settings: Settings) -> int:
    size, gauge = 0, JsonGauge()
    for at in range(0, len(text), _PIECE):
        piece = text[at : at + _PIECE].encode()
        if (size := size + len(piece)) > (most := settings.max_body_bytes):
            raise InvalidRequestError(f"the line is larger than {most:,} bytes (max_body_bytes)")
        gauge.feed(piece)
        gauge.check(settings)
    return gauge.parsed_bytes


def _parse(text: str, number: int, place: str, seen: dict[str, int], settings: Settings) -> Line:
    """`place` names a line that is no request, wherever it moves in the file."""
    custom_id = None
    try:
        size = _measure(text, settings)
        fields = msgspec.json.decode(text, type=Json)
        if isinstance(given := fields.get("custom_id"), str):
            if (first := seen.setdefault(given, number)) != number:
                raise InvalidRequestError(f"line {first} already has {given[:100]!r}", "custom_id")
            custom_id = given
        request: _Request = typed(fields, _Request)
        if request.url not in (urls := [*READERS, *LOOKUPS]):
            raise InvalidRequestError(f"must be one of {', '.join(urls)}", "url")
        id_ = _id(custom_id, request.url, request.body)
        ignored = ignored_fields(fields, _Request.__struct_fields__, {}, "line")
        return Line(id_, number, size, custom_id, request.url, request.body, ignored=ignored)
    except UnicodeError:
        problem = "the line is not in UTF-8"
    except (msgspec.DecodeError, RecursionError) as error:
        problem = f"each line must hold one whole JSON object: {error}"
    except InvalidRequestError as error:
        problem = str(error)
    return Line(_id(place), number, 0, custom_id, problem=problem)


def _id(*content: object) -> str:
    return f"batch_req_{content_hash(msgspec.json.encode(content, order='sorted'))[:32]}"

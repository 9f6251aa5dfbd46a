"""Reads the lines of a batch file, however it was saved.

The file is read twice: on the event loop before the engine starts, and then in a worker thread.
"""

import codecs
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, TextIO

import msgspec

from engine import InvalidRequestError, Settings, StartupError, ignored_fields
from frontends._openai import POOLING_READERS, READERS
from frontends._openai.fields import Json
from frontends._server.errors import typed
from frontends._server.json_meter import JsonMeter
from media import content_hash

ID_PREFIX = "batch_req_"
_CHUNK_CHARACTERS = 1 << 20  # So many characters are read or measured at a time.


class BatchLine(msgspec.Struct, frozen=True):
    """Holds a request, or the `problem` that keeps the line from being one.

    A request's `id` comes from its content, so a later run knows whether it has been answered.
    """

    id: str
    number: int
    memory_bytes: int = 0  # The parsed request takes this much memory.
    custom_id: str | None = None
    url: str = ""
    body: Json = {}
    problem: str | None = None
    ignored: Sequence[str] = ()  # These are its unknown keys beside `body`.

    @property
    def request_id(self) -> str:
        """Return the hash in the line's id, by which the engine knows its request."""
        return self.id.removeprefix(ID_PREFIX)


class _Request(msgspec.Struct, frozen=True):
    """Is a line as OpenAI's batch format defines it."""

    custom_id: Annotated[str, msgspec.Meta(min_length=1)]
    url: str
    body: Json
    method: Literal["POST"] = "POST"


def read_lines(path: Path, settings: Settings) -> Generator[BatchLine]:
    """Yield each line that is not blank. A line has the limits of an HTTP body."""
    parser = _LineParser(settings)
    with path.open(encoding=_detect_encoding(path), errors="surrogateescape") as file:
        try:
            for number, text in enumerate(_truncated_lines(file, settings.max_body_bytes), 1):
                if text:
                    yield parser.parse(text, number)
        except UnicodeError:
            raise StartupError(f"{path} starts as UTF-16, but does not go on so") from None


def _detect_encoding(path: Path) -> str:
    """Return UTF-16 for a file with its byte order mark, as PowerShell's `>` writes, else UTF-8."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return "utf-16" if is_utf16 else "utf-8"


def _truncated_lines(file: TextIO, max_characters: int) -> Iterator[str]:
    """Yield each line, stripped. Of one that is too long, yield only enough to show that it is."""
    read_limit = max_characters + _CHUNK_CHARACTERS
    while text := file.readline(read_limit):
        if not text.endswith("\n"):
            _skip_rest_of_line(file)
        if len(text) < read_limit:
            # Files that were joined have a byte order mark in the middle too.
            text = text.lstrip("\ufeff").strip()
        yield text


def _skip_rest_of_line(file: TextIO) -> None:
    while chunk := file.readline(_CHUNK_CHARACTERS):
        if chunk.endswith("\n"):
            return


class _LineParser:
    """Parses the lines of one file in order, and notices a `custom_id` that comes twice."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._first_line_numbers: dict[str, int] = {}  # The key is a `custom_id`.
        self._num_copies: Counter[str] = Counter()  # The key is the hash of a line's text.

    def parse(self, text: str, number: int) -> BatchLine:
        """Return the line as a request, or else with its problem."""
        text_hash = content_hash(text)
        self._num_copies[text_hash] += 1
        custom_id = None
        try:
            memory_bytes = self._measure(text)
            fields = msgspec.json.decode(text, type=Json)
            custom_id = self._claim_custom_id(fields, number)
            request: _Request = typed(fields, _Request)
            urls = [*READERS, *POOLING_READERS]
            if request.url not in urls:
                raise InvalidRequestError(f"must be one of {', '.join(urls)}", "url")
            return BatchLine(
                id=_line_id(custom_id, request.url, request.body),
                number=number,
                memory_bytes=memory_bytes,
                custom_id=custom_id,
                url=request.url,
                body=request.body,
                ignored=ignored_fields(fields, _Request.__struct_fields__, {}, "line"),
            )
        except UnicodeError:
            problem = "the line is not in UTF-8"
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"each line must hold one whole JSON object: {error}"
        except InvalidRequestError as error:
            problem = str(error)
        # A line that is no request is known by its text and by which copy of that text it is, so
        # that it keeps its id wherever it moves in the file.
        line_id = _line_id(f"{text_hash} {self._num_copies[text_hash]}")
        return BatchLine(id=line_id, number=number, custom_id=custom_id, problem=problem)

    def _measure(self, text: str) -> int:
        """Return the memory that the line takes once it is parsed, or raise if it is too large."""
        max_bytes = self._settings.max_body_bytes
        num_bytes = 0
        gauge = JsonMeter()
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS].encode()
            num_bytes += len(chunk)
            if num_bytes > max_bytes:
                message = f"the line is larger than {max_bytes:,} bytes (max_body_bytes)"
                raise InvalidRequestError(message)
            gauge.feed(chunk)
            gauge.check(self._settings)
        return gauge.parsed_bytes

    def _claim_custom_id(self, fields: Json, number: int) -> str | None:
        """Return the line's `custom_id` if it is a string. Raise if an earlier line has it."""
        custom_id = fields.get("custom_id")
        if not isinstance(custom_id, str):
            return None
        first_number = self._first_line_numbers.setdefault(custom_id, number)
        if first_number != number:
            message = f"line {first_number} already has {custom_id[:100]!r}"
            raise InvalidRequestError(message, "custom_id")
        return custom_id


def _line_id(*content: object) -> str:
    """Return the id for this content. Results files hold these ids, so they must not change."""
    canonical_json = msgspec.json.encode(content, order="sorted")
    return ID_PREFIX + content_hash(canonical_json)[:32]

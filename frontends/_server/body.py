"""Reads a request body within limits that are checked as the bytes arrive."""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack, aclosing, suppress
from typing import Any

import anyio
import msgspec
from starlette.requests import Request

from engine import DeadlineError, Engine, InvalidRequestError, Settings, TooLargeError
from frontends._server.json_gauge import JsonGauge

_SLOWEST = 8 << 10  # bytes a second. An upload may fall behind that by `client_timeout`
_OVERHEAD = 32 << 10  # bytes of a request's tasks, headers and buffers
# A backslash or a pair of surrogates, or else half of a pair.
_ESCAPES = re.compile(rb"\\(?:(\\|u[dD][89abAB]..\\u[dD][c-fC-F]..)|u[dD][89a-fA-F]..)")


class BodyReader:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def read_json(self, request: Request, held: ExitStack) -> dict[str, Any]:
        """The parsed body counts against the engine's memory until `held` is closed."""
        return (await self.read(request, held, None))[0]

    async def read(
        self, request: Request, held: ExitStack, json_bytes: int | None
    ) -> tuple[dict[str, Any], memoryview]:
        """The JSON in a body's first `json_bytes`, or in all of it, and the bytes that follow."""
        settings = self._engine.settings
        hold = held.enter_context(self._engine.hold_memory())
        text, binary, gauge = bytearray(), bytearray(), JsonGauge()

        def take(chunk: bytes) -> None:
            size = len(text) + len(binary) + len(chunk)
            _check_size(size, settings)
            hold(_OVERHEAD + size)
            head = chunk if json_bytes is None else chunk[: json_bytes - len(text)]
            gauge.feed(head)
            gauge.check(settings)
            text.extend(head)
            binary.extend(chunk[len(head) :])

        try:
            hold(_OVERHEAD)
            await _upload(request, settings, take)
            if json_bytes is not None and json_bytes > len(text):
                raise InvalidRequestError(
                    f"the body is shorter than its {json_bytes:,} bytes of JSON"
                )
            kept = _OVERHEAD + gauge.parsed_bytes + 2 * len(binary)  # which is read into strings
            hold(kept + len(text))
            body = _decode(text)
        except BaseException:
            binary.clear()
            raise
        finally:  # now, as an error's traceback would keep it for longer than it is counted
            text.clear()
        hold(kept)
        return body, memoryview(binary)


async def _upload(request: Request, settings: Settings, take: Callable[[bytes], None]) -> None:
    declared = request.headers.get("content-length", "")
    _check_size(int(declared[:20]) if declared.isdecimal() else 0, settings)
    now, patience = anyio.current_time(), settings.client_timeout
    deadline = now + (settings.request_timeout or math.inf)
    with anyio.CancelScope(deadline=min(deadline, now + patience)) as timer:
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                earned = timer.deadline + len(chunk) / _SLOWEST
                timer.deadline = min(deadline, earned, anyio.current_time() + patience)
                take(chunk)
        return
    if timer.deadline == deadline:
        raise DeadlineError("the upload took too long (request_timeout)")
    raise DeadlineError(
        f"the upload stalled, or fell {patience:g} seconds behind {_SLOWEST:,} bytes a second "
        "(client_timeout)"
    )


def _check_size(size: int, settings: Settings) -> None:
    if size > (limit := settings.max_body_bytes):
        raise TooLargeError(f"the body is larger than {limit:,} bytes (max_body_bytes)")


def _decode(text: bytearray) -> dict[str, Any]:
    if text.startswith(b"\xef\xbb\xbf"):  # a byte order mark, as Windows saves one
        del text[:3]
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(text, type=dict[str, Any])
    # JavaScript cuts strings inside a character, and then writes the half as an escape.
    for found in _ESCAPES.finditer(text):
        if not found[1]:
            text[found.start() : found.end()] = rb"\ufffd"
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not a JSON object in UTF-8: {error}") from None

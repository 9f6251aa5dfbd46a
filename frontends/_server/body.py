"""Reads a request body, on the event loop, within limits that are checked as the bytes arrive."""

import math
import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from typing import Any

import anyio
import msgspec
from starlette.requests import Request

from engine import DeadlineError, Engine, InvalidRequestError, Settings, TooLargeError
from frontends._server.json_meter import JsonMeter

# An upload may fall behind this rate by `client_timeout` seconds.
_MIN_BYTES_PER_SECOND = 8 << 10
# This covers a request's tasks, headers and buffers.
REQUEST_OVERHEAD_BYTES = 32 << 10
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# Group 1 is an escaped backslash or a whole surrogate pair. Any other match is a lone surrogate.
_ESCAPES = re.compile(rb"\\(?:(\\|u[dD][89abAB]..\\u[dD][c-fC-F]..)|u[dD][89a-fA-F]..)")


class BodyReader:
    """Reads and parses request bodies, and charges them to the engine's memory budget."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def read_json(self, request: Request, memory_scope: ExitStack) -> dict[str, Any]:
        """Return the parsed body, which is charged to the budget until `memory_scope` closes."""
        body, _ = await self.read(request, memory_scope, num_json_bytes=None)
        return body

    async def read(
        self, request: Request, memory_scope: ExitStack, num_json_bytes: int | None
    ) -> tuple[dict[str, Any], memoryview]:
        """Return the JSON in the body's first `num_json_bytes`, and the bytes that follow it.

        If `num_json_bytes` is None, the whole body is JSON. Both results are charged to the memory
        budget until `memory_scope` closes.
        """
        settings = self._engine.settings
        set_reserved_bytes = memory_scope.enter_context(self._engine.hold_memory())
        text = bytearray()
        binary = bytearray()
        gauge = JsonMeter()

        async def add_chunk(chunk: bytes) -> None:
            num_received = len(text) + len(binary) + len(chunk)
            check_size(num_received, settings)
            set_reserved_bytes(REQUEST_OVERHEAD_BYTES + num_received)
            json_part = chunk
            if num_json_bytes is not None:
                json_part = chunk[: num_json_bytes - len(text)]
            gauge.feed(json_part)
            gauge.check(settings)
            text.extend(json_part)
            binary.extend(chunk[len(json_part) :])

        try:
            set_reserved_bytes(REQUEST_OVERHEAD_BYTES)
            check_declared_size(request, settings)
            await receive_chunks(request, settings, add_chunk)
            if num_json_bytes is not None and num_json_bytes > len(text):
                raise InvalidRequestError(
                    f"the body is shorter than its {num_json_bytes:,} bytes of JSON"
                )
            # The binary part counts twice, because it is later copied into strings.
            retained_bytes = REQUEST_OVERHEAD_BYTES + gauge.parsed_bytes + 2 * len(binary)
            set_reserved_bytes(retained_bytes + len(text))
            body = decode_json(text)
        except BaseException:
            binary.clear()
            raise
        finally:
            # An error's traceback would keep the buffer alive after its reservation has ended.
            text.clear()
        set_reserved_bytes(retained_bytes)
        return body, memoryview(binary)


async def receive_chunks(
    request: Request, settings: Settings, on_chunk: Callable[[bytes], Awaitable[None]]
) -> None:
    """Pass each chunk of the body to `on_chunk`, and raise `DeadlineError` if they come too slowly.

    The client starts with `client_timeout` seconds of credit. Each chunk earns the time that it
    would take at the minimum rate, but the credit never grows beyond `client_timeout`.
    """
    start_time = anyio.current_time()
    client_timeout = settings.client_timeout
    request_deadline = start_time + (settings.request_timeout or math.inf)
    with anyio.CancelScope(deadline=min(request_deadline, start_time + client_timeout)) as timer:
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                earned_deadline = timer.deadline + len(chunk) / _MIN_BYTES_PER_SECOND
                stall_deadline = anyio.current_time() + client_timeout
                timer.deadline = min(request_deadline, earned_deadline, stall_deadline)
                await on_chunk(chunk)
        return

    if timer.deadline == request_deadline:
        raise DeadlineError("the upload took too long (request_timeout)")
    raise DeadlineError(
        f"the upload stalled, or fell {client_timeout:g} seconds behind "
        f"{_MIN_BYTES_PER_SECOND:,} bytes a second (client_timeout)"
    )


def check_declared_size(request: Request, settings: Settings) -> None:
    """Raise `TooLargeError` if the request's Content-Length is over the limit."""
    content_length = request.headers.get("content-length", "")
    if content_length.isdecimal():
        check_size(int(content_length[:20]), settings)


def check_size(num_bytes: int, settings: Settings) -> None:
    """Raise `TooLargeError` if a body of that many bytes is over the limit."""
    limit = settings.max_body_bytes
    if num_bytes > limit:
        raise TooLargeError(f"the body is larger than {limit:,} bytes (max_body_bytes)")


def decode_json(text: bytearray) -> dict[str, Any]:
    """Parse a JSON object. Two common faults are repaired in `text` itself."""
    if text.startswith(_BYTE_ORDER_MARK):  # Windows programs save files with one.
        del text[: len(_BYTE_ORDER_MARK)]
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(text, type=dict[str, Any])
    _replace_lone_surrogates(text)
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not a JSON object in UTF-8: {error}") from None


def _replace_lone_surrogates(text: bytearray) -> None:
    """Overwrite each escaped half of a surrogate pair with the replacement character.

    JavaScript can cut a string inside a character, and then writes the half as an escape.
    """
    for match in _ESCAPES.finditer(text):
        is_lone_surrogate = match[1] is None
        if is_lone_surrogate:
            text[match.start() : match.end()] = rb"\ufffd"

"""Reads a request body within limits that are checked as the bytes arrive."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import anyio
import msgspec
import numpy as np
from starlette.requests import Request

from engine import DeadlineError, InvalidRequestError, OverloadedError, Settings, TooLargeError

UPLOAD_SECONDS = 60  # an upload that pauses for longer gives up the memory that it holds
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class JsonGauge:
    """Counts values and nesting without building anything.

    The decoder holds the GIL, and would do so for seconds over a few megabytes of `[],`.
    """

    def __init__(self) -> None:
        self.elements = self.deepest = self._depth = 0
        self._in_string = self._escaped = False

    def feed(self, chunk: bytes) -> None:
        if not chunk:
            return
        if self._escaped or b"\\" in chunk:
            chunk = chunk[self._escaped :].replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escaped = chunk.endswith(b"\\")
        pieces = chunk.split(b'"')
        outside = b"".join(pieces[self._in_string :: 2])
        self._in_string ^= len(pieces) % 2 == 0
        brackets = outside.translate(_STEPS, _NOT_BRACKETS)
        self.elements += outside.count(b",") + brackets.count(1)
        if brackets:
            depths = self._depth + np.frombuffer(brackets, np.int8).cumsum()
            self.deepest, self._depth = max(self.deepest, int(depths.max())), int(depths[-1])


class BodyReader:
    """Also bounds the bytes of all the bodies that are held at once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._free = max(settings.media_memory_bytes, settings.max_body_bytes)

    async def read_json(self, request: Request, held: ExitStack) -> dict[str, Any]:
        """The body counts against the bound until `held` is closed."""
        return (await self.read(request, held, None))[0]

    async def read(
        self, request: Request, held: ExitStack, json_bytes: int | None
    ) -> tuple[dict[str, Any], memoryview]:
        """The JSON in a body's first `json_bytes`, or in all of it, and the bytes that follow."""
        settings, body, gauge = self._settings, bytearray(), JsonGauge()
        declared = request.headers.get("content-length", "")
        self._check_size(int(declared[:20]) if declared.isdecimal() else 0)
        charge = self.account(held)
        deadline = anyio.current_time() + (settings.request_timeout or np.inf)
        with anyio.CancelScope(
            deadline=min(deadline, anyio.current_time() + UPLOAD_SECONDS)
        ) as timer:
            async for chunk in request.stream():
                timer.deadline = min(deadline, anyio.current_time() + UPLOAD_SECONDS)
                self._check_size(len(body) + len(chunk))
                charge(len(chunk))
                gauge.feed(chunk if json_bytes is None else chunk[: max(0, json_bytes - len(body))])
                if gauge.deepest > settings.max_json_depth:
                    raise InvalidRequestError(
                        f"the JSON nests deeper than {settings.max_json_depth}"
                    )
                if gauge.elements > settings.max_json_elements:
                    raise InvalidRequestError(
                        f"the JSON has over {settings.max_json_elements:,} values"
                    )
                body += chunk
        if timer.cancelled_caught:
            raise DeadlineError("the upload took too long")
        end, view = len(body) if json_bytes is None else json_bytes, memoryview(body)
        if end > len(body):
            raise InvalidRequestError(f"the body is shorter than its {end:,} bytes of JSON")
        start = 3 * body.startswith(b"\xef\xbb\xbf")  # a byte order mark, as Windows saves one
        try:
            return msgspec.json.decode(view[start:end], type=dict[str, Any]), view[end:]
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequestError(f"the body is not a JSON object in UTF-8: {error}") from None

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise TooLargeError(f"the body is larger than {limit:,} bytes (max_body_bytes)")

    def account(self, held: ExitStack) -> Callable[[int], None]:
        """A function that counts bytes against the bound until `held` is closed."""
        taken = 0

        def charge(size: int) -> None:
            nonlocal taken
            if size > self._free:
                raise OverloadedError("waiting requests hold too many uploaded bytes")
            self._free -= size
            taken += size

        held.callback(lambda: charge(-taken))
        return charge

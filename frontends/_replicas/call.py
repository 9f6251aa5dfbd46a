"""Sends one HTTP request to a replica, and reads its reply. It runs on the parent's asyncio loop.

The parent forwards every token of every replica, so this is an asyncio protocol with a parser in
C. A streamed event then reaches the client from the callback that has read it, and wakes no task.
Each call has a connection of its own, whose closing tells the replica to cancel the request.
"""

import asyncio
import errno
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple, cast

import httptools

from engine import InvalidRequestError

Headers = list[tuple[bytes, bytes]]

# These describe one connection, and not the message.
_HOP_HEADERS = frozenset(
    [
        b"connection",
        b"expect",
        b"http2-settings",
        b"keep-alive",
        b"te",
        b"transfer-encoding",
        b"upgrade",
    ]
)
_LINE_BREAK = re.compile(rb"[\r\n\0]")
_MAX_UNREAD_BYTES = 1 << 16
# All calls share this, as each has parsed what it read before the loop reads for another.
_READ_BUFFER = memoryview(bytearray(1 << 16))


class NotListeningError(Exception):
    """No connection was made, so the replica has seen nothing of the request."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(cause.strerror)
        self.is_out_of_files = cause.errno in (errno.EMFILE, errno.ENFILE)


class ReplicaLostError(Exception):
    """The replica has closed the connection before the end of its reply."""


class HttpRequest(NamedTuple):
    """A whole request, which can be sent more than once."""

    method: str
    target: bytes
    headers: Headers
    body: list[bytes]


class ReplicaCall(asyncio.BufferedProtocol):
    """One request's connection. Its `status` and `headers` are the reply's.

    `try_forward` may be set to a function that takes a part of the body at once, or returns False.
    `read` gives the parts that it has not taken. None is offered to it ahead of an earlier one.
    """

    def __init__(self, expects_body: bool) -> None:
        self.status = 0
        self.headers: Headers = []
        self.try_forward: Callable[[bytes], bool] | None = None
        self._expects_body = expects_body
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._unread = bytearray()
        self._is_waiting_for_body = False
        self._is_complete = False
        self._is_closed = False
        self._may_write = True
        self._changed = asyncio.Event()

    async def send(self, head: bytes, body: Iterable[bytes]) -> None:
        """Send the request, unless the replica refuses it before the end."""
        self._transport.write(head)
        for chunk in body:
            await self._wait_until(lambda: self._may_write or bool(self.status))
            if self.status:
                return
            self._transport.write(chunk)

    async def wait_for_head(self) -> None:
        """Wait until the reply's status and headers have arrived."""
        await self._wait_until(lambda: bool(self.status))

    async def read(self) -> bytes:
        """Return the next part of the reply's body, or no bytes at its end."""
        self._is_waiting_for_body = True
        try:
            await self._wait_until(lambda: bool(self._unread) or self._is_complete)
        finally:
            self._is_waiting_for_body = False
        data = bytes(self._unread)
        self._unread.clear()
        self._transport.resume_reading()
        return data

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._is_closed:
                raise ReplicaLostError
            self._changed.clear()
            await self._changed.wait()

    # asyncio calls the following methods.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self._parser = None  # It refers to this object, and the cycle would wait for a collection.
        self._may_write = False
        self._changed.set()

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        self._changed.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        assert self._parser is not None
        self._parser.feed_data(_READ_BUFFER[:nbytes])
        if not self._unread:
            return
        # While the task waits in `read`, it has sent all earlier parts.
        if self._is_waiting_for_body and self.try_forward and self.try_forward(bytes(self._unread)):
            self._unread.clear()
            return
        self._changed.set()
        if len(self._unread) > _MAX_UNREAD_BYTES:
            self._transport.pause_reading()

    # The parser calls the following methods.

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() not in _HOP_HEADERS:
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self.status = self._parser.get_status_code()
        self._is_complete = not self._expects_body
        self._changed.set()

    def on_body(self, body: bytes) -> None:
        self._unread += body

    def on_message_complete(self) -> None:
        self._is_complete = True
        self._changed.set()


@asynccontextmanager
async def call(
    socket_path: str, request: HttpRequest, on_sent: Callable[[], None] = lambda: None
) -> AsyncIterator[ReplicaCall]:
    """Send the request, and yield its call once the reply's head is in. Leaving hangs up."""
    head = _encode_head(request)
    expects_body = request.method != "HEAD"
    loop = asyncio.get_running_loop()
    try:
        transport, reply = await loop.create_unix_connection(
            lambda: ReplicaCall(expects_body), socket_path
        )
    except OSError as error:
        raise NotListeningError(error) from None
    try:
        await reply.send(head, request.body)
        on_sent()
        await reply.wait_for_head()
        yield reply
    finally:
        transport.abort()


def _encode_head(request: HttpRequest) -> bytes:
    """Return the request's head in HTTP/1.1, whatever version the client has used."""
    headers = [
        (name, value)
        for name, value in request.headers
        if name not in _HOP_HEADERS and name != b"content-length"
    ]
    if all(name != b"host" for name, _ in headers):
        headers.append((b"host", b"localhost"))
    headers.append((b"content-length", b"%d" % sum(map(len, request.body))))
    headers.append((b"connection", b"close"))
    lines = [b"%b %b HTTP/1.1" % (request.method.encode(), request.target)]
    lines += [b"%b: %b" % header for header in headers]
    # HTTP/2 can carry bytes that would end a line here. The replica checks all the rest.
    if any(map(_LINE_BREAK.search, lines)):
        raise InvalidRequestError("the path or a header is not valid HTTP")
    return b"\r\n".join([*lines, b"", b""])

"""Sends a reply as server-sent events, and pings the client while there is nothing to send.

Clients and proxies give up on a silent connection, though its request may only be queued, or
generating reasoning that is not shown. Everything here runs on the event loop.
"""

from collections.abc import Callable
from typing import Self

import anyio
from starlette.requests import Request
from starlette.types import Send

from frontends._server.notices import current_notices

COMMENT = b": ping\n\n"

_PING_SECONDS = 5
_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class EventStream:
    """Writes one streamed reply. Enter it, which starts the pings, once a request asks to stream.

    `first` returns the events that open the reply, and `ping` returns a keep-alive event.

    A request that fails while it loads should get its own HTTP status. So a ping opens the reply
    early only if loading outlasts any download. A failure is then an event, and the notices are
    comments instead of headers.
    """

    def __init__(
        self,
        request: Request,
        send: Send,
        first: Callable[[], bytes] = bytes,
        ping: Callable[[], bytes] = lambda: COMMENT,
    ) -> None:
        self.opened = False
        self._state = request.state
        self._send = send
        self._first = first
        self._ping = ping
        self._closed = False
        self._writing = False
        self._wrote_since_check = False
        # This is None unless a ping is being written.
        self._ping_done: anyio.Event | None = None

    def __enter__(self) -> Self:
        self._state.tasks.start_soon(self._keep_alive)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closed = True

    async def open(self) -> None:
        """Start the reply, now that the request has been loaded."""
        if not self.opened:
            await self.write(lambda: b"")
            return
        # A ping has already sent the headers, so the notices go out as comments.
        notices = current_notices().headers()
        comments = "".join(f": {name}: {text}\n\n" for name, text in notices.items())
        await self.write(comments.encode)

    async def write(self, make: Callable[[], bytes], more: bool = True) -> None:
        """Send the events that `make` returns, and end the reply unless there is `more`.

        `make` is called only once any ping has been written, so that events stay in order.
        """
        while self._ping_done is not None:
            await self._ping_done.wait()
        self._writing = True
        try:
            await self._send_events(make, more)
        finally:
            self._writing = False

    async def _send_events(self, make: Callable[[], bytes], more: bool = True) -> None:
        if not more:
            self._closed = True
        data = b""
        if not self.opened:
            self.opened = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            data = self._first()
        data += make()
        if data or not more:
            self._wrote_since_check = True
            await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _keep_alive(self) -> None:
        """Send a ping after each interval without a write, until the stream closes."""
        may_open_at = anyio.current_time() + self._state.engine.settings.fetch_timeout
        while True:
            self._wrote_since_check = False
            interval_start = anyio.current_time()
            await anyio.sleep(_PING_SECONDS)
            if self._closed:
                return
            is_silent = not self._wrote_since_check and not self._writing
            may_write = self.opened or interval_start >= may_open_at
            if is_silent and may_write:
                await self._send_ping()

    async def _send_ping(self) -> None:
        ping_done = anyio.Event()
        self._ping_done = ping_done
        await self._send_events(self._ping)
        self._ping_done = None
        ping_done.set()

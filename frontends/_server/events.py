"""Sends a reply as server-sent events, and pings the client while there is nothing to send.

Clients and proxies give up on a silent connection, though its request may only be waiting for its
turn, or thinking unseen. Everything here runs on the event loop.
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
    """Enter it once the request is known to stream. `first` gives the events that open the reply.

    A request that fails while it loads should get its own status. So the reply opens early only if
    loading outlasts any download. A failure is then an event, and the notices are comments.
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
        self._written = False  # since the last look
        self._pinging: anyio.Event | None = None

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
        notices = current_notices().headers().items()
        await self.write(
            lambda: "".join(f": {name}: {text}\n\n" for name, text in notices).encode()
        )

    async def write(self, make: Callable[[], bytes], more: bool = True) -> None:
        """Send what `make` returns. It is called after any ping, so that events stay in order."""
        while self._pinging is not None:
            await self._pinging.wait()
        self._writing = True
        try:
            await self._put(make, more)
        finally:
            self._writing = False

    async def _put(self, make: Callable[[], bytes], more: bool = True) -> None:
        if not more:
            self._closed = True
        data = b""
        if not self.opened:
            self.opened = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            data = self._first()
        data += make()
        if data or not more:
            self._written = True
            await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _keep_alive(self) -> None:
        may_open_at = anyio.current_time() + self._state.engine.settings.fetch_timeout
        while True:
            self._written = False
            looked_at = anyio.current_time()
            await anyio.sleep(_PING_SECONDS)
            if self._closed:
                return
            if self._written or self._writing or not (self.opened or looked_at >= may_open_at):
                continue
            self._pinging = done = anyio.Event()
            await self._put(self._ping)
            self._pinging = None
            done.set()

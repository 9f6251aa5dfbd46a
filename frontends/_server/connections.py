"""Limits the number of HTTP connections, and drops those whose client has stopped reading.

ASGI has no word for a connection, and a write to one that is full cannot be cancelled on trio.
So hypercorn's classes for a connection are replaced, in both workers, with subclasses.
"""

import traceback
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import hypercorn.asyncio.run
import hypercorn.protocol
import hypercorn.trio.run
import trio
from hypercorn.asyncio.tcp_server import TCPServer as AsyncioServer
from hypercorn.events import Event, Updated
from hypercorn.trio.tcp_server import TCPServer as TrioServer

from engine import OverloadedError, Settings
from frontends._server.http2 import Http2
from frontends._server.http_guards import GuardedHttp1, GuardedHttp2, GuardedWrapper
from frontends._server.throttle import ThrottledWarning

_LOOKS = 10  # at each connection in a `client_timeout`
_WARNING = ThrottledWarning()


def _report(error: BaseException) -> None:
    """Log the error's type and place. Its message may quote what the client sent."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    file = "/".join(Path(frame.filename).parts[-2:])
    cause = f"{type(error).__name__} at {file}:{frame.lineno}"
    _WARNING.log(f"A connection was closed after a protocol error: {cause}")


class Connections:
    """A connection is served from its first request that is not a health check.

    As many again may be open unserved. Of those the oldest makes way, so a check always gets in.
    """

    def __init__(self, settings: Settings) -> None:
        self._most, self._patience = settings.max_connections, settings.client_timeout
        self._served: set[Connection] = set()
        self._unserved: dict[Connection, None] = {}

    async def add(self, connection: "Connection") -> None:
        self._unserved[connection] = None
        if len(self._unserved) > self._most:
            self.remove(oldest := next(iter(self._unserved)))
            await oldest.drop()

    def remove(self, connection: "Connection") -> None:
        self._served.discard(connection)
        self._unserved.pop(connection, None)

    def serve(self, connection: "Connection") -> None:
        if connection in self._unserved:
            if len(self._served) >= self._most:
                raise OverloadedError(f"{self._most:,} connections are open (max_connections)")
            del self._unserved[connection]
            self._served.add(connection)

    async def watch(self) -> None:
        """One task for all, so that a write needs no timer."""
        while True:
            await anyio.sleep(self._patience / _LOOKS)
            for connection in [*self._served, *self._unserved]:
                await connection.look()


class Connection:
    """Mixed into hypercorn's classes. A request finds it in `state.connection`."""

    state: Any
    protocol: Any
    idle_task: Any
    _writing = _written = 0
    _hung_up = False

    async def run(self) -> None:
        self._stuck: dict[Hashable, int] = {}  # for how many looks each thing has stayed the same
        self._all: Connections | None = self.state.get("connections")
        if self._all is None:  # another app in the same process
            return await super().run()  # type: ignore[misc, no-any-return]
        self.state = {**self.state, "connection": self}
        try:
            await self._all.add(self)
            await super().run()  # type: ignore[misc]
        except Exception as error:  # hypercorn has closed it, and on trio would end the worker too
            _report(error)
        finally:
            self._all.remove(self)

    def serve(self) -> None:
        """Raises `OverloadedError` if too many others are served."""
        assert self._all is not None
        self._all.serve(self)

    async def protocol_send(self, event: Event) -> None:
        if self._hung_up and isinstance(event, Updated):
            return
        self._writing += 1
        try:
            await super().protocol_send(event)  # type: ignore[misc]
        finally:
            self._writing -= 1
            self._written += 1

    async def fail(self, error: Exception) -> None:
        """End the connection and its requests after an error in the protocol's code."""
        _report(error)
        await self.drop()

    async def hang_up(self) -> None:
        """Or hypercorn would keep a closed connection, and its place, until the idle timer rang."""
        self._hung_up = True
        await self.idle_task.stop()

    async def look(self) -> None:
        """Drop the connection, or an HTTP/2 stream of it, if it has long been stuck."""
        protocol = self.protocol.protocol if hasattr(self, "protocol") else None
        http2 = protocol if isinstance(protocol, Http2) and not protocol.closed else None
        marks: list[tuple[int, int]] = http2.unread() if http2 else []
        # hypercorn starts no idle timer between HTTP/2's greeting and its first request.
        if self._writing or self._unsent() or (http2 and not http2.keep_alive_requests):
            marks.append((0, self._written if self._writing else 0))
        self._stuck = {mark: self._stuck.get(mark, 0) + 1 for mark in marks}
        for mark in marks:
            if self._stuck[mark] > _LOOKS:
                if http2 and mark[0]:
                    http2.abandon(mark[0])
                else:
                    await self.drop()

    def _unsent(self) -> int:
        return 0

    async def drop(self) -> None:
        """Close it without waiting. Its requests then see a disconnect."""
        if hasattr(self, "protocol"):  # it has none until its TLS handshake is done
            self.protocol.stop_reading()
        await self._abort()

    async def _abort(self) -> None:
        raise NotImplementedError


class _OnAsyncio(Connection, AsyncioServer):
    def _unsent(self) -> int:
        return self.writer.transport.get_write_buffer_size()

    async def _abort(self) -> None:
        self.writer.transport.abort()


class _OnTrio(Connection, TrioServer):
    async def _abort(self) -> None:
        with suppress(trio.BrokenResourceError):
            await trio.aclose_forcefully(self.stream)


def take_over_connections() -> None:
    for module in (hypercorn.asyncio.tcp_server, hypercorn.trio.tcp_server):
        module.ProtocolWrapper = GuardedWrapper  # type: ignore[attr-defined]
    hypercorn.asyncio.run.TCPServer = _OnAsyncio  # type: ignore[attr-defined]
    hypercorn.trio.run.TCPServer = _OnTrio  # type: ignore[attr-defined]
    hypercorn.protocol.H11Protocol = GuardedHttp1  # type: ignore[attr-defined]
    hypercorn.protocol.H2Protocol = GuardedHttp2  # type: ignore[attr-defined, assignment]

"""Limits the number of HTTP connections, and drops those whose client has stopped reading.

ASGI has no concept of a connection, and a write to a full one cannot be cancelled on trio. So
hypercorn's connection classes are replaced with subclasses, in both kinds of worker. Everything
here runs on the event loop.
"""

import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import hypercorn.asyncio.run
import hypercorn.protocol
import hypercorn.trio.run
import trio
from hypercorn.asyncio.tcp_server import TCPServer as AsyncioServer
from hypercorn.events import Event, Updated
from hypercorn.trio.tcp_server import TCPServer as TrioServer

from engine import OverloadedError
from frontends._server.http2 import Http2
from frontends._server.http_guards import GuardedHttp1, GuardedHttp2, GuardedWrapper
from frontends._server.throttle import ThrottledWarning

_CHECKS_PER_TIMEOUT = 10
# HTTP/2 also uses this stream id for the connection as a whole.
_WHOLE_CONNECTION = 0
_WARNING = ThrottledWarning()


def _log_protocol_error(error: BaseException) -> None:
    """Log the error's type and location, but not its message, which may quote the client's data."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    file = "/".join(Path(frame.filename).parts[-2:])
    cause = f"{type(error).__name__} at {file}:{frame.lineno}"
    _WARNING.log(f"A connection was closed after a protocol error: {cause}")


class ConnectionLimiter:
    """Enforces `max_connections` and `client_timeout` on all HTTP connections.

    A connection is pending until its first request that is not a health check, and is admitted from
    then on. Up to `max_connections` of each kind may be open. The oldest pending connection is
    dropped for a new one, so a health check always gets in.
    """

    def __init__(self, max_connections: int, client_timeout: float) -> None:
        self._max_connections = max_connections
        self._client_timeout = client_timeout
        self._admitted: set[Connection] = set()
        # This dict serves as an ordered set, with the oldest connection first.
        self._pending: dict[Connection, None] = {}

    async def add(self, connection: "Connection") -> None:
        """Register a new connection as pending, and drop the oldest if there are too many."""
        self._pending[connection] = None
        if len(self._pending) > self._max_connections:
            oldest = next(iter(self._pending))
            self.remove(oldest)
            await oldest.drop()

    def remove(self, connection: "Connection") -> None:
        """Forget the connection, if it is still registered."""
        self._admitted.discard(connection)
        self._pending.pop(connection, None)

    def admit(self, connection: "Connection") -> None:
        """Admit the connection if it is pending, or raise `OverloadedError` at the limit."""
        if connection not in self._pending:
            return
        limit = self._max_connections
        if len(self._admitted) >= limit:
            raise OverloadedError(f"{limit:,} connections are open (max_connections)")
        del self._pending[connection]
        self._admitted.add(connection)

    async def watch_for_stalls(self) -> None:
        """Check all connections until cancelled. With this one task, no write needs a timer."""
        while True:
            await anyio.sleep(self._client_timeout / _CHECKS_PER_TIMEOUT)
            for connection in [*self._admitted, *self._pending]:
                await connection.drop_if_stalled()


class _Waiting(NamedTuple):
    """Says that a stream, or the whole connection, was waiting for the client at a check.

    `progress` changes when the client reads. So equal values at successive checks mean a stall.
    """

    stream_id: int
    progress: int


class Connection:
    """Adds the limits to hypercorn's connection classes. A request has it as `state.connection`."""

    # hypercorn's class provides these three.
    state: Any
    protocol: Any
    idle_task: Any

    _num_active_writes = 0
    _num_finished_writes = 0
    _closed = False

    async def run(self) -> None:
        """Serve the connection until it closes."""
        self._num_stalled_checks: dict[_Waiting, int] = {}
        self._limiter: ConnectionLimiter | None = self.state.get("connection_limiter")
        if self._limiter is None:  # The connection belongs to another app in the same process.
            return await super().run()  # type: ignore[misc, no-any-return]
        self.state = {**self.state, "connection": self}
        try:
            await self._limiter.add(self)
            await super().run()  # type: ignore[misc]
        except Exception as error:
            # hypercorn has closed the connection. On trio the error would end the worker too.
            _log_protocol_error(error)
        finally:
            self._limiter.remove(self)

    def admit(self) -> None:
        """Count the connection against `max_connections`, or raise `OverloadedError`."""
        assert self._limiter is not None
        self._limiter.admit(self)

    async def protocol_send(self, event: Event) -> None:
        """Send an event as hypercorn does, and count the write for the stall check."""
        if self._closed and isinstance(event, Updated):
            return  # This event would start the idle timer again.
        self._num_active_writes += 1
        try:
            await super().protocol_send(event)  # type: ignore[misc]
        finally:
            self._num_active_writes -= 1
            self._num_finished_writes += 1

    async def fail(self, error: Exception) -> None:
        """End the connection and its requests after an error in the protocol's code."""
        _log_protocol_error(error)
        await self.drop()

    async def mark_closed(self) -> None:
        """Stop the idle timer of a closed connection.

        Otherwise hypercorn would keep the connection, and it would count against the limit, until
        that timer expired.
        """
        self._closed = True
        await self.idle_task.stop()

    async def drop_if_stalled(self) -> None:
        """Drop the connection, or an HTTP/2 stream of it, after `client_timeout` of no progress."""
        http2 = self._open_http2()
        previous = self._num_stalled_checks
        self._num_stalled_checks = {
            waiting: previous.get(waiting, 0) + 1 for waiting in self._find_waiting(http2)
        }
        for waiting, num_checks in self._num_stalled_checks.items():
            if num_checks <= _CHECKS_PER_TIMEOUT:
                continue
            if waiting.stream_id == _WHOLE_CONNECTION:
                await self.drop()
            else:
                assert http2 is not None
                http2.abort_stream(waiting.stream_id)

    def _open_http2(self) -> Http2 | None:
        """Return the connection's protocol if it is HTTP/2 and still open."""
        if not hasattr(self, "protocol"):
            return None
        protocol = self.protocol.protocol
        if isinstance(protocol, Http2) and not protocol.closed:
            return protocol
        return None

    def _find_waiting(self, http2: Http2 | None) -> list[_Waiting]:
        """Return the streams that wait for the client now, and the connection if it does too."""
        waiting = []
        awaits_first_request = False
        if http2 is not None:
            for stream_id, num_bytes in http2.buffered_bytes().items():
                waiting.append(_Waiting(stream_id, progress=num_bytes))
            # hypercorn starts no idle timer between HTTP/2's preface and its first request.
            awaits_first_request = not http2.keep_alive_requests

        if self._num_active_writes:
            waiting.append(_Waiting(_WHOLE_CONNECTION, progress=self._num_finished_writes))
        elif self._num_unsent_bytes() or awaits_first_request:
            waiting.append(_Waiting(_WHOLE_CONNECTION, progress=0))
        return waiting

    def _num_unsent_bytes(self) -> int:
        """Return how many bytes of finished writes the event loop still buffers."""
        return 0

    async def drop(self) -> None:
        """Close the connection without waiting. Its requests then see a disconnect."""
        if hasattr(self, "protocol"):  # There is none until the TLS handshake is done.
            self.protocol.stop_reading()
        await self._abort()

    async def _abort(self) -> None:
        """Close the socket at once."""
        raise NotImplementedError


class AsyncioConnection(Connection, AsyncioServer):
    """A connection of the asyncio worker, which is also the one that `foveal serve` runs."""

    def _num_unsent_bytes(self) -> int:
        return self.writer.transport.get_write_buffer_size()

    async def _abort(self) -> None:
        self.writer.transport.abort()

    def try_write_chunk(self, data: bytes) -> bool:
        """Add to a chunked HTTP/1.1 reply whose head has been sent, unless the client is behind.

        This takes a fraction of the time that a message through ASGI and h11 does. h11 keeps no
        state between chunks, so it can still send later ones and end the reply.
        """
        transport = self.writer.transport
        if transport.get_write_buffer_size() or transport.is_closing():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True


class _TrioConnection(Connection, TrioServer):
    async def _abort(self) -> None:
        with suppress(trio.BrokenResourceError):
            await trio.aclose_forcefully(self.stream)


def take_over_connections() -> None:
    """Replace hypercorn's connection and protocol classes with ours, for the whole process."""
    for module in (hypercorn.asyncio.tcp_server, hypercorn.trio.tcp_server):
        module.ProtocolWrapper = GuardedWrapper  # type: ignore[attr-defined]
    hypercorn.asyncio.run.TCPServer = AsyncioConnection  # type: ignore[attr-defined]
    hypercorn.trio.run.TCPServer = _TrioConnection  # type: ignore[attr-defined]
    hypercorn.protocol.H11Protocol = GuardedHttp1  # type: ignore[attr-defined]
    hypercorn.protocol.H2Protocol = GuardedHttp2  # type: ignore[attr-defined, assignment]

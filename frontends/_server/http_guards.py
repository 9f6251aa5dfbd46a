"""Extends hypercorn's protocol classes, so that an error in them ends only its own connection.

hypercorn lets many of the errors that malformed input causes escape. On trio that ends the worker.
On asyncio it cancels the connection's requests, which may then wait for ever to send a 500.
Here the connection is closed instead, and its requests see an ordinary disconnect. These classes
run on the event loop.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio
from hypercorn import events
from hypercorn.protocol import ProtocolWrapper
from hypercorn.protocol.events import Event as StreamEvent
from hypercorn.protocol.h11 import H11Protocol

from frontends._server.http2 import Http2


async def _fail_connection(state: Mapping[str, Any], error: Exception) -> None:
    connection = state.get("connection")
    if connection is None:  # It belongs to another app in the same process.
        raise error
    await connection.fail(error)


class GuardedWrapper(ProtocolWrapper):
    """Guards the task that reads from the client, in any version of HTTP."""

    _stopped = False
    _read_scope: anyio.CancelScope | None = None

    async def handle(self, event: events.Event) -> None:
        """Handle input or a close as hypercorn does, and drop the connection on an error."""
        if "connection" not in self.state:
            await super().handle(event)
        elif isinstance(event, events.Closed):
            await self._close()
        elif not self._stopped:
            try:
                with anyio.CancelScope() as self._read_scope:
                    await super().handle(event)
            except Exception as error:
                await _fail_connection(self.state, error)

    def stop_reading(self) -> None:
        """Ignore further input, and wake the reader so that it finds the socket closed.

        The reader may be waiting for a request that will never end, such as before a pipelined one.
        """
        self._stopped = True
        if self._read_scope is not None:
            self._read_scope.cancel()

    async def _close(self) -> None:
        try:
            # A stream that an error has left half initialised raises AttributeError.
            with suppress(AttributeError):
                await super().handle(events.Closed())
            await self.state["connection"].mark_closed()
        finally:
            # A request whose write has failed gets here, and its own disconnect cancels it above.
            self.stop_reading()


class GuardedHttp1(H11Protocol):
    """Guards the tasks that write replies."""

    async def stream_send(self, event: StreamEvent) -> None:
        """Write part of a reply, and drop the connection on an error."""
        try:
            await super().stream_send(event)
        except Exception as error:
            await _fail_connection(self.connection_state, error)


class GuardedHttp2(Http2):
    """Guards the tasks that write replies, and the one that sends their frames."""

    async def stream_send(self, event: StreamEvent) -> None:
        """Write part of a reply, and drop the connection on an error."""
        try:
            await super().stream_send(event)
        except Exception as error:
            await _fail_connection(self.connection_state, error)

    async def send_task(self) -> None:
        """Send the streams' frames, and drop the connection on an error."""
        try:
            await super().send_task()
        except Exception as error:
            await _fail_connection(self.connection_state, error)

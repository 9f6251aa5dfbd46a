"""hypercorn's protocol classes, changed so that an error in them ends only its own connection.

hypercorn lets many of the errors that malformed input causes escape. On trio that ends the worker.
On asyncio it cancels the connection's requests, which may then wait for ever to send a 500.
Here the connection is closed instead, and its requests see an ordinary disconnect.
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


async def _fail(state: Mapping[str, Any], error: Exception) -> None:
    connection = state.get("connection")
    if connection is None:  # it belongs to another app in the same process
        raise error
    await connection.fail(error)


class GuardedWrapper(ProtocolWrapper):
    """Guards the task that reads from the client, in any version of HTTP."""

    _stopped = False
    _reading: anyio.CancelScope | None = None

    async def handle(self, event: events.Event) -> None:
        if "connection" not in self.state:
            await super().handle(event)
        elif isinstance(event, events.Closed):
            await self._close()
        elif not self._stopped:
            try:
                with anyio.CancelScope() as self._reading:
                    await super().handle(event)
            except Exception as error:
                await _fail(self.state, error)

    def stop_reading(self) -> None:
        """Ignore further input, and wake the reader so that it finds the socket closed.

        It may be waiting for a request that will never end, such as before a pipelined one.
        """
        self._stopped = True
        if self._reading is not None:
            self._reading.cancel()

    async def _close(self) -> None:
        try:
            with suppress(AttributeError):  # from a stream that an error has left half made
                await super().handle(events.Closed())
            await self.state["connection"].hang_up()
        finally:  # a request whose write has failed is cancelled in here, by its own disconnect
            self.stop_reading()


class GuardedHttp1(H11Protocol):
    """Guards the tasks that write replies."""

    async def stream_send(self, event: StreamEvent) -> None:
        try:
            await super().stream_send(event)
        except Exception as error:
            await _fail(self.connection_state, error)


class GuardedHttp2(Http2):
    """Guards the tasks that write replies, and the one that sends their frames."""

    async def stream_send(self, event: StreamEvent) -> None:
        try:
            await super().stream_send(event)
        except Exception as error:
            await _fail(self.connection_state, error)

    async def send_task(self) -> None:
        try:
            await super().send_task()
        except Exception as error:
            await _fail(self.connection_state, error)

"""What hypercorn's HTTP/2 lacks, and what cannot be supplied from inside ASGI.

hypercorn 0.18 forgets a stream once its reply has ended, and all streams when a write fails, but
goes on reading. The stream's next DATA frame raises `KeyError`, which on trio ends the worker.
"""

from contextlib import suppress
from typing import Any

from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from hypercorn import events
from hypercorn.protocol.events import Event, StreamClosed
from hypercorn.protocol.h2 import H2Protocol


class _Forgotten:
    async def handle(self, event: Event) -> None:
        pass


class _Streams(dict[int, Any]):
    def __missing__(self, stream_id: int) -> _Forgotten:
        return _Forgotten()


class Http2(H2Protocol):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.streams = _Streams()

    async def handle(self, event: events.Event) -> None:
        if isinstance(event, events.Closed):
            await self._close_streams()
        await super().handle(event)

    async def _close_streams(self) -> None:
        """Release every request, also one that waits for its reply to be sent."""
        self.closed = True
        for buffer in list(self.stream_buffers.values()):
            await buffer.close()
        for stream_id in list(self.streams):
            with suppress(AttributeError):  # from a stream that an error has left half made
                await self._close_stream(stream_id)

    def unread(self) -> list[tuple[int, int]]:
        """Each stream that has bytes waiting for the client's window, and how many."""
        return [(id_, len(each.buffer)) for id_, each in self.stream_buffers.items() if each.buffer]

    def abandon(self, stream_id: int) -> None:
        """End one stream. The connection may be a proxy's, which carries other clients too."""
        with suppress(RuntimeError):  # the connection is ending anyway
            self.task_group.spawn(self._abandon, stream_id)

    async def _abandon(self, stream_id: int) -> None:
        with suppress(ProtocolError):
            self.connection.reset_stream(stream_id, ErrorCodes.CANCEL)
        if buffer := self.stream_buffers.get(stream_id):
            self.priority.unblock(stream_id)  # so that the sending task forgets it
            await buffer.close()
        await self.stream_send(StreamClosed(stream_id))
        await self.send(events.RawData(self.connection.data_to_send()))

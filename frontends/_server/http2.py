"""Adds to hypercorn's HTTP/2 what cannot be supplied from inside ASGI. It runs on the event loop.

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


class _EndedStream:
    """Stands in for a stream that hypercorn has forgotten, and discards its events."""

    async def handle(self, event: Event) -> None:
        pass


class _Streams(dict[int, Any]):
    """Maps ids to streams. hypercorn indexes it directly, so a missing id must not raise."""

    def __missing__(self, stream_id: int) -> _EndedStream:
        return _EndedStream()


class Http2(H2Protocol):
    """Extends hypercorn's HTTP/2 to survive late frames and to abort a single stream."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.streams = _Streams()

    async def handle(self, event: events.Event) -> None:
        """Handle an event as hypercorn does, but release the requests first if it is a close."""
        if isinstance(event, events.Closed):
            await self._close_streams()
        await super().handle(event)

    async def stream_send(self, event: Event) -> None:
        """Send as hypercorn does, but reset a stream whose app has returned in mid-reply.

        The client would otherwise wait for the rest for ever.
        """
        buffer = self.stream_buffers.get(event.stream_id)
        if isinstance(event, StreamClosed) and buffer is not None and not buffer.complete:
            await self._abort_stream(event.stream_id)
        else:
            await super().stream_send(event)

    async def _close_streams(self) -> None:
        """Release every request, also one that waits for its reply to be sent."""
        self.closed = True
        for buffer in list(self.stream_buffers.values()):
            await buffer.close()
        for stream_id in list(self.streams):
            # A stream that an error has left half initialised raises AttributeError.
            with suppress(AttributeError):
                await self._close_stream(stream_id)

    def buffered_bytes(self) -> dict[int, int]:
        """Return how many bytes wait for the client's window, for each stream id that has any."""
        return {
            stream_id: len(stream_buffer.buffer)
            for stream_id, stream_buffer in self.stream_buffers.items()
            if stream_buffer.buffer
        }

    def abort_stream(self, stream_id: int) -> None:
        """End one stream. The connection may be a proxy's, which carries other clients too."""
        with suppress(RuntimeError):  # The connection is ending anyway.
            self.task_group.spawn(self._abort_stream, stream_id)

    async def _abort_stream(self, stream_id: int) -> None:
        with suppress(ProtocolError):
            self.connection.reset_stream(stream_id, ErrorCodes.CANCEL)
        buffer = self.stream_buffers.get(stream_id)
        if buffer is not None:
            self.priority.unblock(stream_id)  # This makes the sending task forget the stream.
            await buffer.close()
        await self.stream_send(StreamClosed(stream_id))
        await self.send(events.RawData(self.connection.data_to_send()))

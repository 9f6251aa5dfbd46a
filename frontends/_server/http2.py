"""What hypercorn's HTTP/2 lacks, and what cannot be supplied from inside ASGI.

hypercorn 0.18 forgets a stream once its reply has ended, and all streams when a write fails, but
goes on reading. The stream's next DATA frame raises `KeyError`, which on trio ends the worker.
"""

from contextlib import suppress

import h2.events
import h2.exceptions
from h2.errors import ErrorCodes
from hypercorn.protocol.h2 import H2Protocol


class Http2(H2Protocol):
    async def _handle_events(self, events: list[h2.events.Event]) -> None:
        for event in events:  # one by one, as a stream may be forgotten during any of them
            if isinstance(event, h2.events.DataReceived) and event.stream_id not in self.streams:
                size = event.flow_controlled_length
                self.connection.acknowledge_received_data(size, event.stream_id)
            else:
                await super()._handle_events([event])
        await self._flush()

    def unread(self) -> list[tuple[int, int]]:
        """Each stream that has bytes waiting for the client's window, and how many."""
        return [(id_, len(each.buffer)) for id_, each in self.stream_buffers.items() if each.buffer]

    def abandon(self, stream_id: int) -> None:
        """End one stream. The connection may be a proxy's, which carries other clients too."""
        self.task_group.spawn(self._abandon, stream_id)

    async def _abandon(self, stream_id: int) -> None:
        with suppress(h2.exceptions.ProtocolError):
            self.connection.reset_stream(stream_id, ErrorCodes.CANCEL)
        if buffer := self.stream_buffers.get(stream_id):
            await buffer.close()
        await self._close_stream(stream_id)
        await self._window_updated(stream_id)
        await self._flush()

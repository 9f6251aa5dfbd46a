"""Keeps an HTTP/2 client that hangs up during its upload from ending hypercorn's trio worker.

When a write fails, hypercorn 0.18 forgets the connection's streams but goes on reading. The next
DATA frame raises `KeyError`, which on trio ends the whole worker. The app is never called in
between, so this is the one fault of the server's that cannot be avoided from inside ASGI.
"""

import hypercorn.protocol
from hypercorn.events import Event
from hypercorn.protocol.h2 import H2Protocol


class _Protocol(H2Protocol):
    async def handle(self, event: Event) -> None:
        try:
            await super().handle(event)
        except KeyError:
            if not self.closed:
                raise


def ignore_frames_after_close() -> None:
    hypercorn.protocol.H2Protocol = _Protocol  # type: ignore[attr-defined]

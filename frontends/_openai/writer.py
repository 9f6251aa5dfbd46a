"""Defines what each route that generates provides: a reader of requests, and a writer of replies.

`Endpoint` calls both on the event loop if the work is small, and otherwise in a worker thread.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import msgspec

from engine import Engine, Output, Usage
from frontends._openai.fields import Json
from frontends._server.choices import Job


class Writer(Protocol):
    """A serialiser of one reply, which keeps none of the request's media alive.

    A whole reply takes one call of `whole`. A streamed one takes `begin`, then `add` for each
    output, and then `end` or `fail`. Each of those returns server-sent events.
    """

    def whole(self, outputs: Sequence[Output]) -> Json:
        """Return the reply's body, from the complete output of each choice."""

    def begin(self) -> bytes:
        """Return the events that precede the first output."""

    def add(self, index: int, output: Output) -> bytes:
        """Return the events for the next output of the choice `index`."""

    def ping(self) -> bytes:
        """Return an event that tells the client only that the reply is still coming."""

    def end(self) -> bytes:
        """Return the events that end a reply whose choices have all finished."""

    def fail(self, error: Exception) -> bytes:
        """Return the events that end the reply with an error."""

    @property
    def usage(self) -> Usage:
        """Return the token counts of everything that has been written so far."""


# A reader takes the body and the request's id. Its time grows with the size of the body.
Reader: TypeAlias = Callable[[Engine, Json, str], tuple[Job, Writer]]


def sse_event(content: Json, name: str | None = None) -> bytes:
    """Return one server-sent event, whose data is `content` as JSON."""
    data = msgspec.json.encode(content)
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
    return b"data: %b\n\n" % data


def pre_encoded(content: object) -> msgspec.Raw:
    """Encode one part of a large reply now, as one call for all would hold the GIL for too long."""
    return msgspec.Raw(msgspec.json.encode(content))

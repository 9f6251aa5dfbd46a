"""What each route provides: a reader of its requests, and a writer of its replies."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import msgspec

from engine import Engine, Output, Usage
from frontends._openai.fields import Json
from frontends._server.choices import Job


class Writer(Protocol):
    """Words one reply, either whole or as server-sent events. It holds none of the media."""

    def whole(self, outputs: Sequence[Output]) -> Json: ...

    def begin(self) -> bytes: ...

    def add(self, index: int, output: Output) -> bytes: ...

    def ping(self) -> bytes:
        """Return an event that tells the client only that the reply is still coming."""

    def end(self) -> bytes: ...

    def fail(self, error: Exception) -> bytes: ...

    @property
    def usage(self) -> Usage:
        """Of everything written so far."""


# Takes the body and the request's id. Its time grows with the body, so it runs in a worker.
Reader: TypeAlias = Callable[[Engine, Json, str], tuple[Job, Writer]]


def event(content: Json, name: str | None = None) -> bytes:
    head = b"event: %b\n" % name.encode() if name else b""
    return b"%bdata: %b\n\n" % (head, msgspec.json.encode(content))

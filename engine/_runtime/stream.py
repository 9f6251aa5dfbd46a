"""A reply that is read while it is generated."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Self

import anyio.lowlevel

from engine._api.results import Output, join
from engine._runtime.requests import Choice

_Start = Callable[[], Awaitable[list[Choice]]]


class Stream:
    """Entering loads and validates the request; leaving aborts it if it is still running.

    Each item holds everything generated since the last, so a slow reader loses nothing and
    holds nobody up. No cancel scope stays open in between, so `break` is safe.
    """

    def __init__(self, start: _Start | None, entered: Choice | None = None) -> None:
        self._start, self._entered = start, entered

    @property
    def request_id(self) -> str:
        """What `Engine.abort` takes. Known once the stream is entered."""
        return self._choice().request.id

    @property
    def scaled_media(self) -> Mapping[str, tuple[int, int]]:
        """Each part that was scaled down to fit the context, with its width and height now."""
        return self._choice().adjustments.scaled_media

    @property
    def dropped_frames(self) -> Mapping[str, int]:
        """Each video in `scaled_media` that also got fewer frames, with how many it lost."""
        return self._choice().adjustments.dropped_frames

    @property
    def ignored_fields(self) -> Sequence[str]:
        """The places of the unknown keys and the schema keywords that have no effect."""
        return self._choice().adjustments.ignored_fields

    def _choice(self) -> Choice:
        if self._entered is None:
            raise RuntimeError("enter the stream first: `async with engine.stream(...) as stream`")
        return self._entered

    async def __aenter__(self) -> Self:
        start, self._start = self._start, None  # which also lets go of the caller's media
        if start is None:
            raise RuntimeError("a stream can be entered only once")
        [self._entered] = await start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._choice().abort()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        choice = self._choice()
        if choice.unread or choice.ended:
            await anyio.lowlevel.checkpoint()
        while not (choice.unread or choice.ended):
            await choice.wait(for_output=True)
        if not choice.unread:
            choice.raise_error()
            raise StopAsyncIteration
        unread, choice.unread = choice.unread, []
        return join(unread)

    async def read_all(self) -> Output:
        """Wait for the end, and return everything that has not been read yet as one output."""
        choice = self._choice()
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not choice.ended:
            await choice.wait()
        choice.raise_error()
        unread, choice.unread = choice.unread, []
        return join(unread or [Output("", [], choice.usage)])

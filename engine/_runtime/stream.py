"""A reply that is read while it is generated."""

from collections.abc import Awaitable, Callable
from typing import Self

import anyio.lowlevel

from engine._api.results import Output, join
from engine._runtime.requests import Request, Requests


class Stream:
    """Entering loads and validates the request; leaving aborts it if it is still running.

    Each item holds everything generated since the last, so a slow reader loses nothing and
    holds nobody up. No cancel scope stays open in between, so `break` is safe.
    """

    def __init__(self, start: Callable[[], Awaitable[tuple[Requests, Request]]]) -> None:
        self._start: Callable[[], Awaitable[tuple[Requests, Request]]] | None = start
        self._entered: tuple[Requests, Request] | None = None

    @property
    def request_id(self) -> str:
        """What `Engine.abort` takes. Known once the stream is entered."""
        return self._state()[1].id

    def _state(self) -> tuple[Requests, Request]:
        if self._entered is None:
            raise RuntimeError("enter the stream first: `async with engine.stream(...) as stream`")
        return self._entered

    async def __aenter__(self) -> Self:
        start, self._start = self._start, None  # which also lets go of the caller's media
        if start is None:
            raise RuntimeError("a stream can be entered only once")
        self._entered = await start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        requests, request = self._state()
        requests.abort(request)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        requests, request = self._state()
        if request.unread or request.ended:
            await anyio.lowlevel.checkpoint()
        while not (request.unread or request.ended):
            await request.wait(for_output=True)
        if not request.unread:
            requests.raise_error(request)
            raise StopAsyncIteration
        unread, request.unread = request.unread, []
        return join(unread)

    async def read_all(self) -> Output:
        """Wait for the end, and return everything that has not been read yet as one output."""
        requests, request = self._state()
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not request.ended:
            await request.wait()
        requests.raise_error(request)
        unread, request.unread = request.unread, []
        return join(unread or [Output("", [], request.usage)])

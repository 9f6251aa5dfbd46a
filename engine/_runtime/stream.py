"""A reply that is read while it is generated. It is used on the event loop."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Self

import anyio.lowlevel

from engine._api.results import Output, join
from engine._api.timing import Timing
from engine._runtime.requests import ChoiceState


class Stream:
    """One reply. Entering loads and validates the request, and leaving aborts it if it still runs.

    Each item holds everything generated since the last, so a slow reader loses nothing and
    holds nobody up. No cancel scope stays open in between, so `break` is safe.
    """

    def __init__(
        self,
        start: Callable[[], Awaitable[list[ChoiceState]]] | None = None,
        choice: ChoiceState | None = None,
    ) -> None:
        # A stream that is yet to be entered has `start`, and an entered one has its choice.
        self._start = start
        self._entered_choice = choice

    @property
    def request_id(self) -> str:
        """Return the id that `Engine.abort` takes. It is known once the stream is entered."""
        return self._choice().request.id

    @property
    def scaled_media(self) -> Mapping[str, tuple[int, int]]:
        """Return each part that was scaled down to fit the context, with its width and height."""
        return self._choice().adjustments.scaled_media

    @property
    def dropped_frames(self) -> Mapping[str, int]:
        """Return each video in `scaled_media` that also lost frames, with how many it lost."""
        return self._choice().adjustments.dropped_frames

    @property
    def ignored_fields(self) -> Sequence[str]:
        """Return the places of the unknown keys and the schema keywords that have no effect."""
        return self._choice().adjustments.ignored_fields

    @property
    def dropped_input(self) -> Sequence[str]:
        """Return the messages and the parts that a long chat has lost, from the oldest on."""
        return self._choice().adjustments.dropped_input

    @property
    def timing(self) -> Timing:
        """Return the seconds in each stage so far, or in all once the reply has ended or failed."""
        return self._choice().timing()

    async def __aenter__(self) -> Self:
        start = self._start
        if start is None:
            raise RuntimeError("a stream can be entered only once")
        self._start = None  # This also lets go of the caller's media.
        [self._entered_choice] = await start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._choice().abort()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        choice = self._choice()
        if choice.unread or choice.ended:  # Even a reader that need not wait yields to the loop.
            await anyio.lowlevel.checkpoint()
        while not (choice.unread or choice.ended):
            await choice.wait(for_output=True)
        if not choice.unread:
            choice.raise_error()
            raise StopAsyncIteration
        return _take_unread(choice)

    async def read_all(self) -> Output:
        """Wait for the end, and return everything that has not been read yet as one output."""
        choice = self._choice()
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not choice.ended:
            await choice.wait()
        choice.raise_error()
        if not choice.unread:
            return Output("", [], choice.usage, timing=choice.timing())
        return _take_unread(choice)

    def _choice(self) -> ChoiceState:
        if self._entered_choice is None:
            raise RuntimeError("enter the stream first: `async with engine.stream(...) as stream`")
        return self._entered_choice


def _take_unread(choice: ChoiceState) -> Output:
    outputs = choice.unread
    choice.unread = []
    return join(outputs)

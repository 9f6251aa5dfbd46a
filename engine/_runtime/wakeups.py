"""Wakes the readers of replies, at a pace that the event loop can keep. It runs on that loop."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import anyio.lowlevel
from anyio.abc import TaskGroup

from media import loop_caller

# Hundreds of readers in one turn of the loop would keep a health check waiting.
_MAX_WAKEUPS_PER_TURN = 8
# The tokens of up to this many readers are never held back.
_MAX_READERS_WITHOUT_PAUSE = 16
_PAUSE_SECONDS_PER_READER = 0.0003  # This is a few times what the reader's event costs.
_MAX_PAUSE_SECONDS = 0.04


class Wakeup(Protocol):
    """An event that is awaited once."""

    def set(self) -> None: ...

    def wait(self) -> Awaitable[object]: ...


class _FutureWakeup(asyncio.Future[None]):
    """A wakeup for asyncio, where anyio's event costs several times as much for every token."""

    def set(self) -> None:
        if not self.done():
            self.set_result(None)

    def wait(self) -> Awaitable[None]:
        return self


class Wakeups:
    """Paces the waking of readers, as an event costs far more than a token.

    After waking many readers it pauses, and each then gets all the tokens that came meanwhile as
    one output. For example, waking 100 readers starts a pause of 30 ms.
    """

    def __init__(self, tasks: TaskGroup) -> None:
        self.new_event: Callable[[], Wakeup] = anyio.Event
        self._call_soon: Callable[[Callable[[], None]], object] = loop_caller()
        loop = anyio.lowlevel.current_token().native_token
        if isinstance(loop, asyncio.AbstractEventLoop):
            self.new_event = partial(_FutureWakeup, loop=loop)
            # The thread-safe call writes to a socket, and so gives up the GIL.
            self._call_soon = loop.call_soon
        self._due: deque[Wakeup] = deque()
        self._held_back: list[Wakeup] = []
        self._paused = anyio.Event()
        self._pause_seconds = 0.0
        tasks.start_soon(self._end_pauses)

    def now(self, reader: Wakeup) -> None:
        """Wake the reader in one of the loop's next turns, even during a pause."""
        if not self._due:
            self._call_soon(self._wake_some)
        self._due.append(reader)

    def soon(self, readers: list[Wakeup]) -> None:
        """Wake the readers as `now` does, or when the present pause is over."""
        self._held_back += readers
        if self._paused.is_set():
            return
        woken = self._held_back
        self._held_back = []
        for reader in woken:
            self.now(reader)
        if len(woken) > _MAX_READERS_WITHOUT_PAUSE:
            self._pause_seconds = min(_MAX_PAUSE_SECONDS, len(woken) * _PAUSE_SECONDS_PER_READER)
            self._paused.set()

    async def _end_pauses(self) -> None:
        """Sleep through each pause, and then wake the readers that it held back."""
        while True:
            await self._paused.wait()
            await anyio.sleep(self._pause_seconds)
            self._paused = anyio.Event()
            self.soon([])

    def _wake_some(self) -> None:
        for _ in range(min(_MAX_WAKEUPS_PER_TURN, len(self._due))):
            self._due.popleft().set()
        if self._due:
            self._call_soon(self._wake_some)

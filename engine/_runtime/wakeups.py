"""Wakes the readers of replies, at a pace that the loop can keep."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import anyio.lowlevel
from anyio.abc import TaskGroup

from media import loop_caller

_AT_ONCE = 8  # hundreds of readers in one turn of the loop would keep a health check waiting
_FEW = 16  # readers, whose tokens are never held back
_REST_EACH = 0.0003  # seconds for each reader woken: a few times what its event costs
_LONGEST_REST = 0.04


class Wakeup(Protocol):
    """An event that is awaited once."""

    def set(self) -> None: ...

    def wait(self) -> Awaitable[object]: ...


class _Future(asyncio.Future[None]):
    """On asyncio, anyio's event costs several times as much, and every token needs one."""

    def set(self) -> None:
        if not self.done():
            self.set_result(None)

    def wait(self) -> Awaitable[None]:
        return self


class Wakeups:
    """An event costs far more than a token. So after waking many readers it rests, and each then
    gets all the tokens that came meanwhile as one output. Owned by the event loop."""

    def __init__(self, tasks: TaskGroup) -> None:
        loop = anyio.lowlevel.current_token().native_token
        self.new: Callable[[], Wakeup] = anyio.Event
        self._call_soon: Callable[[Callable[[], None]], object] = loop_caller()
        if isinstance(loop, asyncio.AbstractEventLoop):
            # Its call from any thread writes to a socket, and so gives up the GIL.
            self.new, self._call_soon = partial(_Future, loop=loop), loop.call_soon
        self._due: deque[Wakeup] = deque()
        self._held: list[Wakeup] = []
        self._resting, self._seconds = anyio.Event(), 0.0
        tasks.start_soon(self._rest)

    def now(self, reader: Wakeup) -> None:
        if not self._due:
            self._call_soon(self._wake_some)
        self._due.append(reader)

    def soon(self, readers: list[Wakeup]) -> None:
        """At once, or when the present rest is over."""
        self._held += readers
        if self._resting.is_set():
            return
        held, self._held = self._held, []
        for reader in held:
            self.now(reader)
        if len(held) > _FEW:
            self._seconds = min(_LONGEST_REST, len(held) * _REST_EACH)
            self._resting.set()

    async def _rest(self) -> None:
        while True:
            await self._resting.wait()
            await anyio.sleep(self._seconds)
            self._resting = anyio.Event()
            self.soon([])

    def _wake_some(self) -> None:
        for _ in range(min(_AT_ONCE, len(self._due))):
            self._due.popleft().set()
        if self._due:
            self._call_soon(self._wake_some)

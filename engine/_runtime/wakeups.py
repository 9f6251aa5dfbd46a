"""Wakes the readers of replies, at a pace that the loop can keep."""

from collections import deque

import anyio
from anyio.abc import TaskGroup

from media import loop_caller

_AT_ONCE = 8  # hundreds of readers in one turn of the loop would keep a health check waiting
_FEW = 16  # readers, whose tokens are never held back
_REST_EACH = 0.0003  # seconds for each reader woken: a few times what its event costs
_LONGEST_REST = 0.04


class Wakeups:
    """An event costs far more than a token. So after waking many readers it rests, and each then
    gets all the tokens that came meanwhile as one output. Owned by the event loop."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._call_soon = loop_caller()
        self._due: deque[anyio.Event] = deque()
        self._held: list[anyio.Event] = []
        self._resting, self._seconds = anyio.Event(), 0.0
        tasks.start_soon(self._rest)

    def now(self, reader: anyio.Event) -> None:
        if not self._due:
            self._call_soon(self._wake_some)
        self._due.append(reader)

    def soon(self, readers: list[anyio.Event]) -> None:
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

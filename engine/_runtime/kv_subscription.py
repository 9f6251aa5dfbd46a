"""Carries KV events from the scheduler thread to one reader on the event loop."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import anyio

from engine._api.errors import OverloadedError
from engine._api.kv_events import KVEvent
from engine._runtime.health import EngineHealth
from engine._scheduler.kv_cache.events import BlockEvents, Subscriber
from media import loop_caller

_MAX_SUBSCRIBERS = 16  # Each one adds work to the scheduler thread.
_MAX_PENDING_EVENTS = 1 << 17  # These are the blocks of two million tokens.
_MAX_BATCH_EVENTS = 512  # A reader handles a batch without giving the loop a turn.
_GATHER_SECONDS = 0.01
_HEALTH_POLL_SECONDS = 0.1


class KVSubscription:
    """An asynchronous iterator of batches of KV events."""

    def __init__(self, health: EngineHealth) -> None:
        self._health = health
        self._call_soon = loop_caller()
        self._pending: deque[KVEvent] = deque()
        self._overflowed = False
        # The reader puts an event here before it waits, and the scheduler thread takes it.
        self._waiters: deque[anyio.Event] = deque(maxlen=1)

    def put(self, event: KVEvent) -> None:
        """Queue an event. This runs on the scheduler thread, and never waits for the reader."""
        if self._overflowed or len(self._pending) >= _MAX_PENDING_EVENTS:
            self._overflowed = True
            return
        self._pending.append(event)
        if self._waiters:
            self._call_soon(self._waiters.pop().set)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[KVEvent]:
        if len(self._pending) < _MAX_BATCH_EVENTS:
            await self._wait_for_event()
            # A busy engine fills blocks in every step, and a message costs far more than an event.
            await anyio.sleep(_GATHER_SECONDS)
        self._health.check_serving()
        if self._overflowed:
            raise OverloadedError("KV events were lost, as they were not read in time")
        batch_size = min(len(self._pending), _MAX_BATCH_EVENTS)
        return [self._pending.popleft() for _ in range(batch_size)]

    async def _wait_for_event(self) -> None:
        """Return once an event is pending, or raise once the engine takes no more requests."""
        while not self._pending:
            self._health.check_serving()
            arrived = anyio.Event()
            self._waiters.append(arrived)
            # An event that was queued before the line above has woken nobody.
            if not self._pending:
                with anyio.move_on_after(_HEALTH_POLL_SECONDS):
                    await arrived.wait()


@contextmanager
def subscribe(
    events: BlockEvents, tenant: str | None, health: EngineHealth
) -> Iterator[KVSubscription]:
    """Yield a subscription to one tenant's events, which lasts until the block ends."""
    num_own = sum(subscriber.tenant == tenant for subscriber in events.subscribers)
    if num_own >= _MAX_SUBSCRIBERS:
        raise OverloadedError(f"KV events may have {_MAX_SUBSCRIBERS} subscribers")
    subscription = KVSubscription(health)
    subscriber = Subscriber(tenant, subscription.put)
    events.subscribers = (*events.subscribers, subscriber)
    try:
        yield subscription
    finally:
        events.subscribers = tuple(other for other in events.subscribers if other is not subscriber)

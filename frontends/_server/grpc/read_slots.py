"""Limits how many gRPC request messages are read at once. It runs on the event loop.

grpcio tells a message's size only once all of it has arrived, so any read may bring
`max_body_bytes` that no budget has counted. A read therefore needs one of a few slots, and may not
keep it for long.
"""

from collections.abc import Callable
from contextlib import ExitStack

import anyio

from engine import DeadlineError, InvalidRequestError, OverloadedError
from frontends._server.grpc.raw_call import RawCall

# A read's time is counted in ticks, so that a pause of the server itself counts only as one.
_TICK_SECONDS = 0.05


class ReadSlots:
    """Shares a few slots among the calls that want to read their request.

    The newest call goes first, so that it never has to wait out a queue of stalled uploads. A read
    counts as slow after `slow_after` seconds, and fails after `timeout` seconds.
    """

    def __init__(self, num_slots: int, slow_after: float, timeout: float) -> None:
        self._num_free = num_slots
        self._slow_after = slow_after
        self._timeout = timeout
        self._waiters: list[anyio.Event] = []

    async def receive(
        self,
        raw_call: RawCall,
        slot: ExitStack,
        try_reserve_largest: Callable[[], bool] = lambda: False,
    ) -> bytes:
        """Take a slot, and return the call's only message. Closing `slot` frees the slot.

        A slow read frees its slot early, if `try_reserve_largest` can reserve memory for the
        largest possible message. Otherwise it is refused as soon as another call needs the slot.
        """
        data: bytes | None = None
        read_finished = False
        evicted = False

        async def free_slot_if_slow() -> None:
            nonlocal evicted
            for _ in range(round(self._slow_after / _TICK_SECONDS)):
                await anyio.sleep(_TICK_SECONDS)
            while not try_reserve_largest():
                if self._waiters:
                    evicted = True
                    tasks.cancel_scope.cancel()
                await anyio.sleep(_TICK_SECONDS)
            slot.close()

        async with anyio.create_task_group() as tasks:
            tasks.cancel_scope.deadline = anyio.current_time() + self._timeout
            await self._acquire()
            slot.callback(self._release)
            tasks.start_soon(free_slot_if_slow)
            data = await raw_call.receive()
            read_finished = True
            tasks.cancel_scope.cancel()

        if data is not None:
            return data
        if read_finished:
            raise InvalidRequestError("the call has no request")
        if evicted:
            raise OverloadedError("the upload is slow, and other calls are waiting")
        raise DeadlineError("the upload took too long")

    async def _acquire(self) -> None:
        if self._num_free:
            self._num_free -= 1
            return
        granted = anyio.Event()
        self._waiters.append(granted)
        try:
            await granted.wait()
        except BaseException:
            if granted.is_set():  # The slot came together with the cancellation, so pass it on.
                self._release()
            else:
                self._waiters.remove(granted)
            raise

    def _release(self) -> None:
        if self._waiters:
            newest = self._waiters.pop()
            newest.set()
        else:
            self._num_free += 1

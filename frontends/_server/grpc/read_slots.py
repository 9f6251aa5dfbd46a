"""Takes in the request messages of calls, a few at a time.

grpcio tells a message's size only once all of it is here, so any read may bring `max_body_bytes`
that nothing has counted. A read therefore needs one of a few places, and may not linger in it.
"""

from collections.abc import Callable
from contextlib import ExitStack

import anyio

from engine import DeadlineError, EngineError, InvalidRequestError, OverloadedError
from frontends._server.grpc.transport import Wire

_TICK = 0.05  # a read's time is counted in these, so that a pause of our own counts only once


class Intake:
    """The newest call goes first: it cannot be made to wait out a crowd that has stalled."""

    def __init__(self, places: int, grace: float, seconds: float) -> None:
        """A read is slow after `grace` seconds, and fails after `seconds`."""
        self._free, self._grace, self._seconds = places, grace, seconds
        self._waiting: list[anyio.Event] = []

    async def receive(
        self, wire: Wire, place: ExitStack, count: Callable[[], bool] = lambda: False
    ) -> bytes:
        """The call's only message. The place is free again once `place` is closed.

        A slow read moves out of its place if `count` finds memory for the largest message.
        Otherwise it is refused as soon as another call needs the place.
        """
        data: bytes | None = None
        errors: list[EngineError] = [DeadlineError("the upload took too long")]

        async def watch() -> None:
            for _ in range(round(self._grace / _TICK)):
                await anyio.sleep(_TICK)
            while not count():
                if self._waiting:
                    errors[0] = OverloadedError("the upload is slow, and other calls are waiting")
                    tasks.cancel_scope.cancel()
                await anyio.sleep(_TICK)
            place.close()

        async with anyio.create_task_group() as tasks:
            tasks.cancel_scope.deadline = anyio.current_time() + self._seconds
            await self._enter()
            place.callback(self._leave)
            tasks.start_soon(watch)
            data = await wire.receive()
            errors[0] = InvalidRequestError("the call has no request")
            tasks.cancel_scope.cancel()
        if data is None:
            raise errors.pop()
        return data

    async def _enter(self) -> None:
        if self._free:
            self._free -= 1
            return
        self._waiting.append(turn := anyio.Event())
        try:
            await turn.wait()
        except BaseException:
            if turn.is_set():
                self._leave()
            else:
                self._waiting.remove(turn)
            raise

    def _leave(self) -> None:
        if self._waiting:
            self._waiting.pop().set()
        else:
            self._free += 1

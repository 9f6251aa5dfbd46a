"""The lifetimes of admitted requests. Owned by the event loop.

Ending a request is one synchronous call, whatever its phase, so no form of cancellation can
interrupt the release of what it holds.
"""

import logging
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from itertools import count
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

from engine._api.errors import (
    DeadlineError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
)
from engine._api.results import Output, Usage
from engine._runtime.metrics import Metrics
from engine._runtime.scheduler_thread import DeviceThread, Outcome
from engine._scheduler.sequence import Sequence
from media import loop_caller

T = TypeVar("T")


class Request:
    def __init__(self, request_id: str, arrival: int) -> None:
        self.id = request_id
        self.arrival = arrival
        self.held = ExitStack()  # memory for media, given back at the first token
        self.preparing = anyio.CancelScope()
        self.timer = anyio.CancelScope()
        self.sequence: Sequence | None = None
        self.unread: list[Output] = []
        self.usage = Usage()
        self.error: EngineError | None = None
        self.ended = self.wants_output = False
        self.changed = anyio.Event()
        self.admitted_at = self.last_at = time.monotonic()

    async def wait(self, for_output: bool = False) -> None:
        """Until it has ended, or with `for_output`, until there is anything to read."""
        self.wants_output = for_output
        self.changed = anyio.Event()
        await self.changed.wait()


class Requests:
    def __init__(self, device: DeviceThread, limit: int, tasks: TaskGroup, metrics: Metrics):
        self._device = device
        self._limit = limit
        self._tasks = tasks
        self._metrics = metrics
        self._arrivals = count()
        self._by_id: dict[str, Request] = {}
        self._by_sequence: dict[Sequence, Request] = {}
        self._emptied = anyio.Event()
        self._to_wake: deque[anyio.Event] = deque()
        self._call_soon = loop_caller()

    def __len__(self) -> int:
        return len(self._by_id)

    def admit(self, request_id: str | None, timeout: float | None) -> Request:
        if len(self) >= self._limit:
            self._metrics.requests.labels("overloaded").inc()
            raise OverloadedError(f"the engine already holds {self._limit} requests")
        if request_id in self._by_id:
            raise InvalidRequestError("a request with this id is still running", "request_id")
        request = Request(request_id or uuid.uuid4().hex, next(self._arrivals))
        self._by_id[request.id] = request
        if timeout is not None:
            self._tasks.start_soon(self._expire, request, timeout)
        return request

    async def _expire(self, request: Request, timeout: float) -> None:
        with request.timer:
            await anyio.sleep(timeout)
            self.fail(request, DeadlineError(f"the request took more than {timeout:g} seconds"))

    async def prepare(
        self, request: Request, work: Callable[[ExitStack], Awaitable[T]]
    ) -> T | None:
        """Run the stages before the scheduler. None if the request was aborted meanwhile."""
        try:
            with request.preparing:
                result = await work(request.held)
                if not request.ended:
                    return result
        except EngineError as error:
            self.fail(request, error)
        except Exception as error:
            if not request.ended:
                logging.getLogger("foveal").exception("Request %s failed", request.id)
                self.fail(request, EngineError(f"internal error: {type(error).__name__}"))
        except BaseException:
            self.abort(request)
            raise
        finally:
            if request.ended:  # it may have reserved more between its end and its cancellation
                request.held.close()
        self.raise_error(request)
        return None

    @staticmethod
    def raise_error(request: Request) -> None:
        try:
            if request.error is not None:
                raise request.error
        finally:  # its traceback holds the request, and through the frames, the media
            request.error = None

    def submit(self, request: Request, sequence: Sequence) -> None:
        sequence.arrival = request.arrival
        request.sequence, request.last_at = sequence, time.monotonic()
        request.usage = Usage(len(sequence.tokens))
        self._by_sequence[sequence] = request
        self._device.submit(sequence)

    def deliver(self, outcomes: list[tuple[Sequence, Outcome]]) -> None:
        now = time.monotonic()
        for sequence, outcome in outcomes:
            request = self._by_sequence.get(sequence)
            if request is None:  # it ended while this was on its way
                continue
            if isinstance(outcome, EngineError):
                self.fail(request, outcome)
            elif outcome is None:
                self.end(request, "stop")
            else:
                if request.usage.completion_tokens:
                    self._metrics.token_gap.observe(now - request.last_at)
                else:
                    request.held.close()
                    self._metrics.first_token.observe(now - request.admitted_at)
                    self._metrics.queue.observe((sequence.started_at or now) - request.last_at)
                request.usage, request.last_at = outcome.usage, now
                request.unread.append(outcome)
                if request.wants_output:
                    self._wake(request)
                if outcome.finish_reason:
                    self.end(request, outcome.finish_reason)

    def find(self, request_id: str) -> Request | None:
        return self._by_id.get(request_id)

    def abort(self, request: Request) -> None:
        if not request.ended:
            request.unread.append(Output("", [], request.usage, "abort"))
            self.end(request, "abort")

    def fail(self, request: Request, error: EngineError) -> None:
        if not request.ended:
            request.error = error
            self.end(request, "invalid" if isinstance(error, InvalidRequestError) else "error")

    def fail_all(self, make_error: Callable[[], EngineError]) -> None:
        for request in list(self._by_id.values()):
            self.fail(request, make_error())

    def end(self, request: Request, outcome: str) -> None:
        if request.ended:
            return
        request.ended = True
        request.preparing.cancel()
        request.timer.cancel()
        request.held.close()
        if request.sequence is not None:
            if outcome in ("abort", "error"):
                self._device.abort(request.sequence)
            del self._by_sequence[request.sequence]
            request.sequence = None
        del self._by_id[request.id]
        self._metrics.requests.labels(outcome).inc()
        self._wake(request)
        if not self._by_id:
            self._emptied.set()

    def _wake(self, request: Request) -> None:
        request.wants_output = False
        if not self._to_wake:
            self._call_soon(self._wake_next)
        self._to_wake.append(request.changed)

    def _wake_next(self) -> None:
        """Hundreds of readers in one turn of the loop would keep a health check waiting."""
        self._to_wake.popleft().set()
        if self._to_wake:
            self._call_soon(self._wake_next)

    async def wait_until_empty(self) -> None:
        while self._by_id:
            if self._emptied.is_set():
                self._emptied = anyio.Event()
            await self._emptied.wait()

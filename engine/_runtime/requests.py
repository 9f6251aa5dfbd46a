"""The lifetimes of admitted requests. Owned by the event loop.

Ending a request is one synchronous call, whatever its phase, so no form of cancellation can
interrupt the release of what it holds.
"""

import errno
import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import asdict, replace

from engine._api.errors import DeadlineError, EngineError, InvalidRequestError, OverloadedError
from engine._api.results import Adjustments, Output, Usage
from engine._runtime.metrics import Metrics
from engine._runtime.scheduler_thread import SchedulerThread
from engine._runtime.wakeups import Wakeups
from engine._scheduler.outcomes import Outcomes
from engine._scheduler.sequence import Sequence

T = TypeVar("T")


class Request:
    """What its choices share. It has ended once all of them have."""

    def __init__(self, request_id: str) -> None:
        self.id = request_id
        self.held = ExitStack()  # memory for media, given back at the first token of any choice
        self.preparing = anyio.CancelScope()
        self.timer = anyio.CancelScope()
        self.running: list[Choice] = []
        self.admitted_at = time.monotonic()


class Choice:
    def __init__(self, request: Request, arrival: int, requests: "Requests") -> None:
        self.request, self._requests = request, requests
        self.arrival = arrival
        self.sequence: Sequence | None = None
        self.unread: list[Output] = []
        self.usage = Usage()
        self.adjustments = Adjustments()
        self.error: EngineError | None = None
        self.ended = self.wants_output = False
        self.changed = self._requests.wakeups.new()
        self.last_at = request.admitted_at

    async def wait(self, for_output: bool = False) -> None:
        """Until it has ended, or with `for_output`, until there is anything to read."""
        if threading.get_ident() != self._requests.thread_id:
            raise RuntimeError("a stream works only on the event loop that entered its engine")
        self.wants_output = for_output
        self.changed = self._requests.wakeups.new()
        await self.changed.wait()

    def abort(self) -> None:
        if not self.ended:
            self.unread.append(Output("", [], self.usage, "abort"))
            self._requests.end(self, "abort")

    def raise_error(self) -> None:
        try:
            if self.error is not None:
                raise self.error
        finally:  # its traceback holds the choice, and through the frames, the media
            self.error = None


class Requests:
    """Its length, which `limit` bounds, is the number of choices that have not ended."""

    def __init__(self, thread: SchedulerThread, limit: int, tasks: TaskGroup, metrics: Metrics):
        self._thread = thread
        self._limit = limit
        self.thread_id = threading.get_ident()
        self._tasks = tasks
        self._metrics = metrics
        self._arrivals = count()
        self._count = 0
        self._by_id: dict[str, Request] = {}
        self._by_sequence: dict[Sequence, Choice] = {}
        self._emptied = anyio.Event()
        self.wakeups = Wakeups(tasks)

    def __len__(self) -> int:
        return self._count

    def admit(self, request_id: str | None, timeout: float | None, n: int) -> list[Choice]:
        """All `n` choices, or none."""
        if len(self) + n > self._limit:
            self._metrics.requests.labels("overloaded").inc()
            room = "" if n == 1 else f", and has no room for {n} more"
            raise OverloadedError(f"the engine already holds {len(self)} requests{room}")
        if request_id in self._by_id:
            raise InvalidRequestError("a request with this id is still running", "request_id")
        request = Request(request_id or uuid.uuid4().hex)
        request.running += [Choice(request, next(self._arrivals), self) for _ in range(n)]
        self._by_id[request.id] = request
        self._count += n
        if timeout is not None:
            self._tasks.start_soon(self._expire, request, timeout)
        return list(request.running)

    async def _expire(self, request: Request, timeout: float) -> None:
        with request.timer:
            await anyio.sleep(timeout)
            message = f"the request took more than {timeout:g} seconds"
            self._fail(request, partial(DeadlineError, message))

    async def prepare(
        self, choices: list[Choice], work: Callable[[ExitStack], Awaitable[T]]
    ) -> T | None:
        """Run the stages before the scheduler. None if the request was aborted meanwhile."""
        request = choices[0].request
        try:
            with request.preparing:
                result = await work(request.held)
                if request.running:
                    return result
        except EngineError as error:
            for choice in choices:
                self.end(choice, error, counted=choice is choices[0])  # as one refusal
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                self._fail(request, partial(OverloadedError, "the limit on open files is reached"))
            elif request.running:
                logging.getLogger("foveal").exception("Request %s failed", request.id)
                self._fail(request, partial(EngineError, f"internal error: {type(error).__name__}"))
        except BaseException:
            for choice in choices:
                choice.abort()
            raise
        finally:
            if not request.running:  # it may have reserved more since it ended
                request.held.close()
        for other in choices[1:]:  # nobody reads these
            other.error = None
        choices[0].raise_error()
        return None

    def submit(self, choice: Choice, sequence: Sequence) -> None:
        sequence.arrival = choice.arrival
        choice.sequence, choice.last_at = sequence, time.monotonic()
        choice.usage = Usage(len(sequence.token_ids))
        choice.adjustments = sequence.adjustments
        self._by_sequence[sequence] = choice
        self._thread.submit(sequence)

    def deliver(self, outcomes: Outcomes) -> None:
        now, readers, lasts = time.monotonic(), [], []
        for sequence, outcome in outcomes:
            choice = self._by_sequence.get(sequence)
            if choice is None:  # it ended while this was on its way
                continue
            if not isinstance(outcome, Output):
                self.end(choice, outcome or "stop")
                continue
            if choice.usage.completion_tokens:
                lasts.append(choice.last_at)
                if choice.wants_output:
                    readers.append(choice.changed)
            else:
                outcome = replace(outcome, **asdict(choice.adjustments))
                choice.request.held.close()
                self._metrics.first_token.observe(now - choice.request.admitted_at)
                self._metrics.queue.observe((sequence.started_at or now) - choice.last_at)
                if choice.wants_output:
                    self.wakeups.now(choice.changed)
            choice.usage, choice.last_at, choice.wants_output = outcome.usage, now, False
            choice.unread.append(outcome)
            if outcome.finish_reason:
                self._metrics.observe_finished(now - choice.request.admitted_at, outcome.usage)
                self.end(choice, outcome.finish_reason)
        self.wakeups.soon(readers)
        for last, tokens in Counter(lasts).items():
            self._metrics.observe_token_gaps(now - last, tokens)

    def find(self, request_id: str) -> list[Choice]:
        """Its choices that have not ended."""
        return list(self._by_id[request_id].running) if request_id in self._by_id else []

    def _fail(self, request: Request, make_error: Callable[[], EngineError]) -> None:
        for choice in list(request.running):
            self.end(choice, make_error())

    def fail_all(self, make_error: Callable[[], EngineError]) -> None:
        for request in list(self._by_id.values()):
            self._fail(request, make_error)

    def end(self, choice: Choice, outcome: str | EngineError, counted: bool = True) -> None:
        if choice.ended:
            return
        choice.ended, request = True, choice.request
        if isinstance(outcome, EngineError):
            choice.error = outcome
            outcome = "invalid" if isinstance(outcome, InvalidRequestError) else "error"
        if choice.sequence is not None:
            if outcome in ("abort", "error"):
                self._thread.abort(choice.sequence)
            del self._by_sequence[choice.sequence]
            choice.sequence = None
        self._count -= 1
        self._metrics.requests.labels(outcome).inc(counted)
        self.wakeups.now(choice.changed)
        request.running.remove(choice)
        if not request.running:
            request.preparing.cancel()
            request.timer.cancel()
            request.held.close()
            del self._by_id[request.id]
            if not self._by_id:
                self._emptied.set()

    async def wait_until_empty(self) -> None:
        while self._by_id:
            if self._emptied.is_set():
                self._emptied = anyio.Event()
            await self._emptied.wait()

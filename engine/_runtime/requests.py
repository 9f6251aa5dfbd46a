"""The lifetimes of admitted requests. It runs on the event loop.

A request is admitted, prepared (`prepare`), submitted to the scheduler (`submit`), given its
outputs (`deliver`), and ended (`end`). Every way to stop one comes to `end`:

- `Engine.abort`, or leaving a stream's block, calls `ChoiceState.abort`.
- Cancelling the caller's task aborts too, in `prepare`, in `run_to_end`, or as the block is left.
- A timeout, a shutdown or a fatal error ends each choice with an error.

`end` is one synchronous call, so no form of cancellation can interrupt the release of what a
request holds. It does not wait for the work to stop. What stops it depends on the stage:

- While it is being prepared, `end` cancels `RequestState.preparing`, and the `await` in progress
  raises. A download is closed, and a wait for memory or for a pool leaves its queue.
- A worker that has started runs on until its next `check_cancelled`, and its result is dropped.
  `jobs.py` keeps its memory reserved until then.
- A decode that other requests wait for too goes on for them (`shared_cache.py`).
- Once it is submitted, `end` sends the scheduler thread an abort. Between turns, the scheduler
  frees its blocks and cancels the tiles that nobody else wants. `deliver` drops any late output.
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

from engine._api.errors import (
    DeadlineError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    checked,
)
from engine._api.results import Adjustments, Output, RequestRecord, Usage
from engine._api.settings import Seconds
from engine._api.timing import Timing
from engine._runtime.metrics import Metrics
from engine._runtime.recorder import current_recorder
from engine._runtime.scheduler_thread import SchedulerThread
from engine._runtime.scope import set_within
from engine._runtime.stage_timer import StageTimer, current_timer
from engine._runtime.vllm_metrics import AdaptersInUse
from engine._runtime.wakeups import Wakeups
from engine._scheduler.outcomes import Outcomes
from engine._scheduler.sequence import Sequence

T = TypeVar("T")

log = logging.getLogger("foveal")


class RequestState:
    """What the choices of one request share. The request has ended once all of them have."""

    def __init__(self, request_id: str) -> None:
        self.id = request_id
        # This holds the memory of its media, which is released at the first token of any choice.
        self.reservations = ExitStack()
        self.preparing = anyio.CancelScope()
        self.timer = anyio.CancelScope()
        self.unfinished: list[ChoiceState] = []
        self.stage_timer = StageTimer()
        self.admitted_at = self.stage_timer.log.started_at
        self.recorder = current_recorder.get()
        self.counted_records: list[RequestRecord] = []  # The metrics get these when it ends.


class ChoiceState:
    """One of a request's replies, with the outputs that its reader has not taken yet."""

    def __init__(self, request: RequestState, arrival: int, requests: "Requests") -> None:
        self.request = request
        self.arrival = arrival
        self._requests = requests
        self.sequence: Sequence | None = None  # It is set only while the scheduler has it.
        self.unread: list[Output] = []
        self.usage = Usage()
        self.adjustments = Adjustments()
        self.error: EngineError | None = None
        self.ended = False
        self.wants_output = False
        self.changed = requests.wakeups.new_event()
        self.last_event_at = request.admitted_at  # It was admitted, submitted or given a token.
        self.first_token_at: float | None = None
        self.stages = request.stage_timer.log  # It gets a log of its own when it is submitted.
        self.record: RequestRecord | None = None  # It is set when the choice ends.

    def timing(self) -> Timing:
        """Return the seconds in each stage, until the choice ended or else until now."""
        if self.record is not None:
            return self.record.timing
        return Timing.of(self.stages.timeline())

    async def wait(self, for_output: bool = False) -> None:
        """Wait until the choice has ended, or with `for_output`, until it has anything to read."""
        if threading.get_ident() != self._requests.thread_id:
            raise RuntimeError("a stream works only on the event loop that entered its engine")
        self.wants_output = for_output
        self.changed = self._requests.wakeups.new_event()
        await self.changed.wait()

    def abort(self) -> None:
        """End the choice with `finish_reason` "abort", unless it has ended already."""
        if not self.ended:
            self.unread.append(Output("", [], self.usage, finish_reason="abort"))
            self._requests.end(self, "abort")

    def raise_error(self) -> None:
        """Raise the error that ended the choice, if one did. It is raised only once."""
        try:
            if self.error is not None:
                raise self.error
        finally:  # Its traceback holds this choice, and through the frames, the media.
            self.error = None


class Requests:
    """The admitted requests. Its length, which `limit` bounds, counts their unfinished choices."""

    def __init__(
        self,
        thread: SchedulerThread,
        limit: int,
        tasks: TaskGroup,
        metrics: Metrics,
    ) -> None:
        self._thread = thread
        self._limit = limit
        self._tasks = tasks
        self._metrics = metrics
        self._arrivals = count()
        self._num_choices = 0
        self._by_id: dict[str, RequestState] = {}
        self._by_sequence: dict[Sequence, ChoiceState] = {}
        self._emptied = anyio.Event()
        self.thread_id = threading.get_ident()
        self.wakeups = Wakeups(tasks)

    def __len__(self) -> int:
        return self._num_choices

    def admit(self, request_id: str | None, timeout: float | None, n: int) -> list[ChoiceState]:
        """Admit all `n` choices of a request, or raise and admit none."""
        if self._num_choices + n > self._limit:
            self._metrics.requests.labels("overloaded").inc()
            message = f"the engine already holds {self._num_choices} requests"
            if n > 1:
                message += f", and has no capacity for {n} more"
            raise OverloadedError(message)
        if request_id in self._by_id:
            raise InvalidRequestError("a request with this id is still running", "request_id")
        request = RequestState(request_id or uuid.uuid4().hex)
        request.unfinished = [ChoiceState(request, next(self._arrivals), self) for _ in range(n)]
        self._by_id[request.id] = request
        self._num_choices += n
        if timeout is not None:
            self._tasks.start_soon(self._expire, request, timeout)
        return list(request.unfinished)

    async def prepare(
        self, choices: list[ChoiceState], work: Callable[[ExitStack], Awaitable[T]]
    ) -> T | None:
        """Run the stages before the scheduler. Return None if the request was aborted meanwhile.

        `work` is given the request's reservations. Unless its result is returned, every choice has
        ended, and the error that ended them, if any, is raised.
        """
        request = choices[0].request
        try:
            # `end` cancels the first scope, and the code after it goes on.
            with request.preparing, set_within(current_timer, request.stage_timer):
                result = await work(request.reservations)
                if request.unfinished:
                    return result
        except EngineError as error:
            for choice in choices:  # The metrics count them as one refusal.
                self.end(choice, error, counted=choice is choices[0])
        except Exception as error:
            self._fail_unexpectedly(request, error)
        except BaseException:  # The caller's own task was cancelled.
            for choice in choices:
                choice.abort()
            raise
        finally:
            if not request.unfinished:  # The work may have reserved more since the request ended.
                request.reservations.close()
        for other in choices[1:]:  # Nobody will read these errors.
            other.error = None
        choices[0].raise_error()
        return None

    async def prepare_unnamed(
        self, choice: ChoiceState, work: Callable[[ExitStack], Awaitable[T]]
    ) -> T:
        """Prepare a request whose id no caller knows, so that nobody can abort it."""
        result = await self.prepare([choice], work)
        assert result is not None
        return result

    def submit(self, choice: ChoiceState, sequence: Sequence) -> None:
        """Hand a prepared choice's sequence to the scheduler thread."""
        sequence.arrival = choice.arrival
        choice.stages = choice.stages.copy()
        choice.stages.enter("queue")
        sequence.stages = choice.stages
        choice.sequence = sequence
        choice.last_event_at = time.monotonic()
        choice.usage = Usage(prompt_tokens=len(sequence.token_ids))
        choice.adjustments = sequence.adjustments
        self._by_sequence[sequence] = choice
        self._thread.submit(sequence)

    async def run_to_end(self, choice: ChoiceState, sequence: Sequence) -> None:
        """Submit a sequence that generates nothing, and wait for it. Cancelling this aborts it."""
        try:
            self.submit(choice, sequence)
            await choice.wait()
        finally:
            choice.abort()
        choice.raise_error()

    def deliver(self, outcomes: Outcomes) -> None:
        """Give each choice what a step has produced for it, and wake the readers."""
        now = time.monotonic()
        readers = []
        previous_token_times = []
        num_prefill_tokens = 0
        for sequence, outcome in outcomes:
            choice = self._by_sequence.get(sequence)
            if choice is None:  # It ended while this was on its way.
                continue
            if not isinstance(outcome, Output):  # It failed, or it generates nothing and is done.
                self.end(choice, outcome or "stop")
                continue
            if choice.usage.completion_tokens:
                previous_token_times.append(choice.last_event_at)
                if choice.wants_output:
                    readers.append(choice.changed)
            else:
                outcome = replace(outcome, **asdict(choice.adjustments))
                self._on_first_token(choice, sequence, now)
                num_prefill_tokens += outcome.usage.prompt_tokens - outcome.usage.cached_tokens
            choice.usage = outcome.usage
            choice.last_event_at = now
            choice.wants_output = False
            choice.unread.append(outcome)
            if outcome.finish_reason:
                self._metrics.observe_finished(now - choice.request.admitted_at, outcome.usage)
                self.end(choice, outcome.finish_reason)
        self.wakeups.soon(readers)
        self._metrics.observe_step(num_prefill_tokens + len(outcomes))
        for previous_time, num_tokens in Counter(previous_token_times).items():
            self._metrics.observe_token_gaps(now - previous_time, num_tokens)

    def end(self, choice: ChoiceState, outcome: str | EngineError, counted: bool = True) -> None:
        """End a choice at any stage, with a finish reason or an error. A second call does nothing.

        Without `counted`, the metrics leave it out.
        """
        if choice.ended:
            return
        choice.ended = True
        if isinstance(outcome, EngineError):
            choice.error = outcome
            reason = "invalid" if isinstance(outcome, InvalidRequestError) else "error"
        else:
            reason = outcome
        self._record(choice, reason, counted)
        if choice.sequence is not None:
            if reason in ("abort", "error"):  # For any other, the scheduler itself ended it.
                self._thread.abort(choice.sequence)
            del self._by_sequence[choice.sequence]
            choice.sequence = None
        self._num_choices -= 1
        if counted:
            self._metrics.requests.labels(reason).inc()
        self.wakeups.now(choice.changed)

        request = choice.request
        request.unfinished.remove(choice)
        if not request.unfinished:
            request.preparing.cancel()
            request.timer.cancel()
            request.reservations.close()
            self._metrics.observe_request(request.counted_records)
            del self._by_id[request.id]
            if not self._by_id:
                self._emptied.set()

    def find(self, request_id: str) -> list[ChoiceState]:
        """Return the choices of that request that have not ended."""
        request = self._by_id.get(request_id)
        return list(request.unfinished) if request else []

    def adapters_in_use(self, num_loaded: int) -> AdaptersInUse:
        """Return the adapters of the sequences that the scheduler has."""
        running = set()
        waiting = set()
        for sequence in self._by_sequence:
            adapter = sequence.adapter
            if adapter is None:
                continue
            if sequence.stages.current == "queue":
                waiting.add(adapter.name)
            else:
                running.add(adapter.name)
        return AdaptersInUse(sorted(running), sorted(waiting), num_loaded)

    def fail_all(self, make_error: Callable[[], EngineError]) -> None:
        """End every choice of every request, each with an error of its own."""
        for request in list(self._by_id.values()):
            self._fail(request, make_error)

    async def wait_until_empty(self) -> None:
        """Wait until every request has ended."""
        while self._by_id:
            if self._emptied.is_set():
                self._emptied = anyio.Event()
            await self._emptied.wait()

    def _record(self, choice: ChoiceState, outcome: str, counted: bool) -> None:
        """Make the record of a choice that is ending, and give it to all who want it."""
        record = self._make_record(choice, outcome)
        choice.record = record
        choice.usage = record.usage
        if choice.unread and choice.unread[-1].finish_reason:
            choice.unread[-1] = replace(choice.unread[-1], timing=record.timing)
        request = choice.request
        if request.recorder is not None:
            request.recorder.records.append(record)
        needed_no_scheduler = choice.sequence is None and outcome == "stop"
        if counted and not needed_no_scheduler:
            request.counted_records.append(record)

    def _make_record(self, choice: ChoiceState, outcome: str) -> RequestRecord:
        timeline = choice.stages.timeline()
        record = RequestRecord(
            request_id=choice.request.id,
            outcome=outcome,
            usage=choice.usage,
            timeline=timeline,
            timing=Timing.of(timeline),
            first_token_at=choice.first_token_at,
        )
        sequence = choice.sequence
        if sequence is None:
            return record
        adapter = sequence.adapter.name if sequence.adapter else None
        record = replace(record, num_preemptions=sequence.num_preemptions, adapter=adapter)
        if sequence.reply is None:  # No output has brought its count of cached tokens.
            usage = replace(choice.usage, cached_tokens=sequence.num_cached_tokens)
            return replace(record, usage=usage)
        params = sequence.reply.params
        return replace(
            record, max_tokens=params.max_tokens, temperature=params.temperature, top_p=params.top_p
        )

    def _on_first_token(self, choice: ChoiceState, sequence: Sequence, now: float) -> None:
        request = choice.request
        request.reservations.close()
        choice.first_token_at = now
        self._metrics.observe_first_token(now - request.admitted_at)
        self._metrics.queue.observe((sequence.started_at or now) - choice.last_event_at)
        if choice.wants_output:  # A first token is never held back.
            self.wakeups.now(choice.changed)

    async def _expire(self, request: RequestState, timeout: float) -> None:
        with request.timer:
            await anyio.sleep(timeout)
            message = f"the request took more than {timeout:g} seconds"
            self._fail(request, partial(DeadlineError, message))

    def _fail_unexpectedly(self, request: RequestState, error: Exception) -> None:
        """Fail a request for an error that is not the engine's own. Call it from the handler."""
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            self._fail(request, partial(OverloadedError, "the limit on open files is reached"))
        elif request.unfinished:
            log.exception("Request %s failed", request.id)
            self._fail(request, partial(EngineError, f"internal error: {type(error).__name__}"))

    def _fail(self, request: RequestState, make_error: Callable[[], EngineError]) -> None:
        for choice in list(request.unfinished):
            self.end(choice, make_error())


def effective_timeout(timeout: object, engine_timeout: float | None) -> float | None:
    """Return the shorter of a caller's `timeout` and the engine's, or None if neither is set."""
    callers_timeout: float | None = checked(timeout, Seconds | None, "timeout")
    limits = [limit for limit in (callers_timeout, engine_timeout) if limit is not None]
    return min(limits, default=None)

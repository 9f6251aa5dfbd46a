"""A pool of worker threads whose jobs can be cancelled without exceeding its capacity.

The event loop submits, awaits and cancels the jobs. `Pool._work` and `check_cancelled` run on the
worker threads.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, TypeVar, TypeVarTuple, cast

import anyio
import anyio.lowlevel

from media._loop import loop_caller

T = TypeVar("T")
Args = TypeVarTuple("Args")


class JobCancelled(BaseException):
    """This unwinds a cancelled job. It is no Exception, so no decoder takes it for bad input."""


class _Job:
    """One call and its outcome. They are cleared early, as the executor's queue may keep a job."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call: Callable[[], Any] | None = call
        self.result: Any = None
        self.error: BaseException | None = None
        self.cancelled = False
        self.done = anyio.Event()


_current_job: ContextVar[_Job | None] = ContextVar("media_job", default=None)


def check_cancelled() -> None:
    """Unwind the pool job running on this thread if it was cancelled; otherwise do nothing."""
    job = _current_job.get()
    if job is not None and job.cancelled:
        raise JobCancelled


class Pool:
    """A pool that runs blocking functions on at most `capacity` threads, in arrival order.

    Use it once, as an async context manager. Leaving cancels every job and joins every thread.
    `initializer` runs on each thread before that thread's first job.
    """

    def __init__(
        self, name: str, capacity: int, initializer: Callable[[], None] | None = None
    ) -> None:
        self._name = name
        self._capacity = capacity
        self._initializer = initializer
        # A slot is a thread, so no form of cancellation can free one that is still working.
        self._executor = ThreadPoolExecutor(capacity, thread_name_prefix=name)
        self._all_started = threading.Barrier(capacity + 1)
        self._thread_state = threading.local()
        self._open = False
        self._lock = threading.Lock()  # It guards both sets and the fields of their jobs.
        self._jobs: set[_Job] = set()
        self._running: set[_Job] = set()

    @property
    def jobs(self) -> int:
        """Return the number of jobs that are queued or running. Any thread may read it."""
        return len(self._jobs)

    @property
    def busy(self) -> int:
        """Return the number of running jobs, including cancelled ones that have yet to stop.

        Any thread may read it.
        """
        return len(self._running)

    async def __aenter__(self) -> Self:
        self._call_soon = loop_caller()
        self._open = True
        # All threads start now, so that their number says nothing about the load so far.
        for _ in range(self._capacity):
            self._executor.submit(self._all_started.wait)
        self._all_started.wait()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._open = False
        with self._lock:
            jobs = list(self._jobs)
        for job in jobs:
            self._cancel(job)
            job.done.set()

        joined = anyio.Event()

        def join() -> None:
            self._executor.shutdown(cancel_futures=True)
            self._call_soon(joined.set)

        joiner = threading.Thread(target=join, name=f"{self._name}_join")
        joiner.start()
        await _wait_despite_cancellation(joined, then=joiner.join)

    async def run(self, fn: Callable[[*Args], T], *args: *Args) -> T:
        """Return `fn(*args)`, computed on a worker thread.

        Cancelling returns at once: a queued job never starts, and a running one stops at its next
        `check_cancelled()`. Raise RuntimeError if the pool is not open, or closes meanwhile.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        if not self._open:
            raise RuntimeError(f"the {self._name} pool is not open")
        job = _Job(partial(fn, *args))
        del fn, args  # A traceback through this frame must not keep them alive.
        with self._lock:
            self._jobs.add(job)
        try:
            self._executor.submit(self._work, job)
            await job.done.wait()
            if job.cancelled:
                raise RuntimeError(f"the {self._name} pool was closed")
            if job.error is not None:
                raise job.error
            return cast(T, job.result)
        finally:
            # This does not await, as native asyncio cancellation would break through a shield.
            self._cancel(job)

    def _cancel(self, job: _Job) -> None:
        """Mark a job as cancelled, and drop its call and outcome. A finished job may be passed."""
        with self._lock:
            job.cancelled = True
            if job not in self._running:
                self._jobs.discard(job)
        # The worker no longer writes to a cancelled job, and finalisers run outside the lock.
        job.call = None
        job.result = None
        job.error = None

    def _work(self, job: _Job) -> None:
        """Run a job on this worker thread, unless it was cancelled, and wake its caller."""
        with self._lock:
            call = job.call
            job.call = None
            if job.cancelled or call is None:
                return
            self._running.add(job)
        result = None
        error = None
        token = _current_job.set(job)
        try:
            self._initialize_thread()
            result = call()
        except BaseException as raised:
            error = raised
        _current_job.reset(token)
        with self._lock:
            if not job.cancelled:
                job.result = result
                job.error = error
        # The error's traceback holds this frame: left in it, the error would form a cycle.
        del call, result, error
        with self._lock:
            self._running.remove(job)
            self._jobs.remove(job)
        self._call_soon(job.done.set)

    def _initialize_thread(self) -> None:
        """Run the initializer if this thread has not completed it yet.

        This is part of a job, so that a failure reaches a caller instead of breaking the executor.
        """
        if self._initializer is not None and not hasattr(self._thread_state, "initialized"):
            self._initializer()
            self._thread_state.initialized = True


async def _wait_despite_cancellation(event: anyio.Event, then: Callable[[], None]) -> None:
    """Wait for `event` and call `then`, holding back any native cancellation until afterwards."""
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not event.is_set():
            try:
                await event.wait()
            except anyio.get_cancelled_exc_class() as raised:
                cancellation = raised
    then()
    if cancellation is not None:
        raise cancellation

"""The scheduler thread, and the one boundary between it and the event loop.

Sequences come in through a queue. What a step produces goes out in one call on the loop. The
thread never waits for the loop, so a slow reader cannot hold it up.
"""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeAlias

import anyio
from msgspec.structs import asdict

from engine._api.errors import OverloadedError, StartupError, UnavailableError, summarise
from engine._api.results import ModelInfo, Stats
from engine._api.settings import Settings
from engine._runner.importing import importing
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.resident_memory import trim_heap
from engine._scheduler.core import EngineCore
from engine._scheduler.kv_cache.events import BlockEvents
from engine._scheduler.outcomes import Outcomes
from engine._scheduler.scheduler import Scheduler
from engine._scheduler.sequence import Sequence
from media import loop_caller

if TYPE_CHECKING:
    from engine._models.adapters.store import AdapterWeights
    from engine._models.loader import Model
    from engine._runner.protocol import Runner

_Command: TypeAlias = Callable[[Scheduler, "Runner"], None]

_IDLE_SECONDS_BEFORE_TRIM = 2
_JOIN_SECONDS = 10  # The wait is bounded, as a download or a hung device cannot be interrupted.


class _Stop(BaseException):
    """Unwinds the thread from wherever it is."""


class SchedulerThread:
    """The thread that loads the model and runs the engine core.

    Its public methods run on the event loop, and so do `on_outcomes` and `on_fatal`.
    """

    def __init__(
        self,
        settings: Settings,
        pools: Pools,
        metrics: Metrics,
        on_outcomes: Callable[[Outcomes], None],
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self._settings = settings
        self._pools = pools
        self._metrics = metrics
        self._on_outcomes = on_outcomes
        self._on_fatal = on_fatal
        self._inbox: SimpleQueue[_Command | None] = SimpleQueue()  # None stops the thread.
        self._stopping = False
        self._serving = False
        self._thread = threading.Thread(target=self._main, name="foveal-scheduler", daemon=True)
        self._call_soon = loop_caller()
        self._loading_ended = anyio.Event()
        self._thread_ended = anyio.Event()
        self._loaded: tuple[Model, ModelInfo] | None = None
        self._load_error: BaseException | None = None
        self._pending_adapters: set[anyio.Event] = set()  # Their callers wait for the thread.
        # Only the thread writes these, each in one assignment. The loop reads them.
        self.stats = Stats()
        self.block_events: BlockEvents | None = None
        self.progress = 0  # It counts the turns of the core that did something.
        self.working = False  # It is false while the thread waits for a request.

    async def start(self) -> tuple[Model, ModelInfo]:
        """Load the model. Other threads may use only those parts of it that never change."""
        self._thread.start()
        await self._loading_ended.wait()
        error = self._load_error
        if isinstance(error, StartupError):
            raise error
        loaded = self._loaded  # It is read once, as the thread clears it when it ends.
        if loaded is None:
            cause = summarise(error or _Stop())
            raise StartupError(f"model: cannot load {self._settings.model!r}: {cause}") from error
        return loaded

    def submit(self, sequence: Sequence) -> None:
        """Have the scheduler add the sequence before its next turn."""
        self._inbox.put(lambda scheduler, _: scheduler.add(sequence))

    def abort(self, sequence: Sequence) -> None:
        """Have the scheduler remove the sequence before its next turn."""
        self._inbox.put(lambda scheduler, _: scheduler.remove(sequence))

    async def add_adapter(self, number: int, weights: AdapterWeights) -> None:
        """Have the runner add a LoRA adapter before the next turn, and wait for that."""
        done = anyio.Event()
        error: Exception | None = UnavailableError("the engine has stopped")

        def add(_: Scheduler, runner: Runner) -> None:
            nonlocal error
            try:
                runner.add_adapter(number, weights)
            except MemoryError as cause:
                error = OverloadedError(f"there is no memory for it; unload an adapter ({cause})")
            else:
                error = None
            self.progress += 1
            self._call_soon(done.set)

        if not self._stopping:
            self._pending_adapters.add(done)
            self._inbox.put(add)
            try:
                await done.wait()
            finally:
                self._pending_adapters.remove(done)
        if error is not None:
            raise error

    def remove_adapter(self, number: int) -> None:
        """Have the runner free a LoRA adapter. Any thread may call this, and so may a finalizer."""
        self._inbox.put(lambda _, runner: runner.remove_adapter(number))

    def stop(self) -> None:
        """Tell the thread to end, without waiting for it."""
        self._stopping = True
        self._inbox.put(None)
        for done in self._pending_adapters:
            done.set()

    async def join(self, hung: bool) -> None:
        """Stop the thread, and unless it is known to be `hung`, wait a while for it to end."""
        self.stop()
        timeout = 0 if hung else _JOIN_SECONDS
        deadline = time.monotonic() + timeout
        try:
            with anyio.move_on_after(timeout, shield=True):
                await self._thread_ended.wait()
        finally:  # asyncio's own cancellation breaks through the shield.
            self._thread.join(max(0, deadline - time.monotonic()))

    # Everything below runs on the thread.

    def _main(self) -> None:
        try:
            self._load_and_serve()
        except _Stop:
            pass
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They would keep the device's memory.
            if not self._serving:
                self._load_error = error
            elif not self._stopping:  # Once it is stopping, other ranks may have ended under it.
                self._report_fatal(error)
        finally:
            # The gauges drop to zero, and the counters keep their values.
            stats = asdict(self.stats)
            self.stats = Stats(**{name: stats[name] for name in stats if name.endswith("_total")})
            self._loaded = None
            self.block_events = None
            self._call_soon(self._loading_ended.set)
            self._call_soon(self._thread_ended.set)

    def _load_and_serve(self) -> None:
        with self._open_runner() as (runner, model, info):
            observe_encode_seconds = self._metrics.media.labels("encode").observe
            core = EngineCore(runner, self._settings, observe_encode_seconds)
            trim_heap()
            self._report(core)
            self.block_events = core.scheduler.kv_cache.events
            self._loaded = (model, info)
            self._serving = True
            self._call_soon(self._loading_ended.set)
            with closing(core):
                while True:
                    self._read_inbox(core, runner)
                    if core.turn():
                        self.progress += 1
                    self._report(core)

    def _open_runner(self) -> AbstractContextManager[tuple[Runner, Model, ModelInfo]]:
        settings = self._settings
        num_threads = self._pools.num_compute_threads
        media_pool = self._pools.cpu
        # Importing torch takes seconds, which the loop must not wait for.
        with importing(settings):
            from engine._runner.startup import open_runner

        if settings.tensor_parallel_size == 1:
            return open_runner(settings, num_threads, lambda: media_pool.busy, self._check_stopping)

        from engine._runner.ranks.leader import open_ranks

        return open_ranks(
            settings, num_threads, lambda: media_pool.busy, self._check_stopping, self._report_fatal
        )

    def _check_stopping(self) -> None:
        if self._stopping:
            raise _Stop

    def _read_inbox(self, core: EngineCore, runner: Runner) -> None:
        """Run every command in the inbox. If the core is idle, first wait for one."""
        self._check_stopping()
        if core.idle:
            self.working = False
            self._run_command(core, runner, self._wait_for_command())
        elif self._inbox.empty():
            return
        while not self._inbox.empty():
            self._run_command(core, runner, self._inbox.get())
        self._report(core)

    def _wait_for_command(self) -> _Command | None:
        try:
            return self._inbox.get(timeout=_IDLE_SECONDS_BEFORE_TRIM)
        except Empty:
            trim_heap()
        return self._inbox.get()

    def _run_command(self, core: EngineCore, runner: Runner, command: _Command | None) -> None:
        self.working = True
        if command is None:
            raise _Stop
        command(core.scheduler, runner)

    def _report(self, core: EngineCore) -> None:
        """Publish the counts, and send the loop any outcomes."""
        # The counts go first, so whoever has seen a reply end also sees its blocks freed.
        self.stats = core.stats()
        outcomes = core.outcomes.take_all()
        if outcomes:
            self._call_soon(partial(self._on_outcomes, outcomes))

    def _report_fatal(self, error: BaseException) -> None:
        self._call_soon(partial(self._on_fatal, error))

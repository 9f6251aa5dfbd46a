"""The scheduler thread, and the one boundary between it and the event loop.

Sequences come in through a queue. What a step produces goes out in one call on the loop. The
thread never waits for the loop, so a slow reader cannot hold it up.
"""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeAlias

import anyio
from msgspec.structs import asdict

from engine._api.errors import StartupError, summarise
from engine._api.results import ModelInfo, Stats
from engine._api.settings import Settings
from engine._runner.importing import importing
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.resident_memory import trim_heap
from engine._scheduler.core import EngineCore
from engine._scheduler.outcomes import Outcomes
from engine._scheduler.scheduler import Scheduler
from engine._scheduler.sequence import Sequence
from media import loop_caller

if TYPE_CHECKING:
    from engine._models.loader import Model

_Command: TypeAlias = tuple[Callable[[Scheduler, Sequence], None], Sequence]
_TRIM_AFTER = 2  # seconds without work
_JOIN_SECONDS = 10  # a download or a hung device cannot be interrupted


class _Stop(BaseException):
    """Unwinds the thread from wherever it is."""


class SchedulerThread:
    """Public methods run on the loop, and so do `on_outcomes` and `on_fatal`."""

    def __init__(
        self,
        settings: Settings,
        pools: Pools,
        metrics: Metrics,
        on_outcomes: Callable[[Outcomes], None],
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self._settings, self._pools, self._metrics = settings, pools, metrics
        self._on_outcomes, self._on_fatal = on_outcomes, on_fatal
        self._inbox: SimpleQueue[_Command | None] = SimpleQueue()
        self._stopping = self._serving = False
        self._thread = threading.Thread(target=self._main, name="foveal-scheduler", daemon=True)
        self._call_soon = loop_caller()
        self._loaded, self._ended = anyio.Event(), anyio.Event()
        self._model: tuple[Model, ModelInfo] | None = None
        self._load_error: BaseException | None = None
        # Written by the thread alone, each in one assignment; read by the loop.
        self.stats = Stats()
        self.progress = 0
        self.working = False

    async def start(self) -> tuple[Model, ModelInfo]:
        """Load the model. Of it, other threads may use only what never changes."""
        self._thread.start()
        await self._loaded.wait()
        if isinstance(error := self._load_error, StartupError):
            raise error
        if (model := self._model) is None:
            cause = summarise(error or _Stop())
            raise StartupError(f"model: cannot load {self._settings.model!r}: {cause}") from error
        return model

    def submit(self, sequence: Sequence) -> None:
        self._inbox.put((Scheduler.add, sequence))

    def abort(self, sequence: Sequence) -> None:
        self._inbox.put((Scheduler.remove, sequence))

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(None)

    async def join(self, hung: bool) -> None:
        self.stop()
        deadline = time.monotonic() + (0 if hung else _JOIN_SECONDS)
        try:
            with anyio.move_on_after(deadline - time.monotonic(), shield=True):
                await self._ended.wait()
        finally:  # asyncio's own cancellation breaks through the shield
            self._thread.join(max(0, deadline - time.monotonic()))

    # Everything below runs on the thread.

    def _main(self) -> None:
        try:
            self._load_and_serve()
        except _Stop:
            pass
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or it would keep the device's memory
            if not self._serving:
                self._load_error = error
            elif not self._stopping:  # by then, other ranks may have been ended under it
                self._call_soon(partial(self._on_fatal, error))
        finally:
            totals = {name: n for name, n in asdict(self.stats).items() if name.endswith("_total")}
            self.stats, self._model = Stats(**totals), None
            self._call_soon(self._loaded.set)
            self._call_soon(self._ended.set)

    def _load_and_serve(self) -> None:
        # Importing torch takes seconds, which the loop must not wait for.
        with importing(self._settings):
            from engine._runner.startup import open_runner

        settings, threads, workers = self._settings, self._pools.threads, self._pools.cpu
        given = (settings, threads, lambda: workers.busy, self._check_stopping)
        if settings.tensor_parallel_size == 1:
            opening = open_runner(*given)
        else:
            from engine._runner.ranks.leader import open_ranks

            opening = open_ranks(*given, lambda e: self._call_soon(partial(self._on_fatal, e)))
        with opening as (runner, model, info):
            core = EngineCore(runner, settings, self._metrics.media.labels("encode").observe)
            trim_heap()
            self._report(core)
            self._model, self._serving = (model, info), True
            self._call_soon(self._loaded.set)
            with closing(core):
                while True:
                    self._read_inbox(core)
                    self.progress += core.turn()
                    self._report(core)

    def _check_stopping(self) -> None:
        if self._stopping:
            raise _Stop

    def _read_inbox(self, core: EngineCore) -> None:
        self._check_stopping()
        wait = core.idle
        if self._inbox.empty() and not wait:
            return
        self.working = not wait
        while wait or not self._inbox.empty():
            command, wait, self.working = self._next_command(), False, True
            if command is None:
                raise _Stop
            action, sequence = command
            action(core.scheduler, sequence)
        self._report(core)

    def _next_command(self) -> _Command | None:
        try:
            return self._inbox.get(timeout=_TRIM_AFTER)
        except Empty:
            trim_heap()
        return self._inbox.get()

    def _report(self, core: EngineCore) -> None:
        """The counts go first, so whoever has seen a reply end also sees its blocks freed."""
        self.stats = core.stats()
        if outcomes := core.outcomes.take_all():
            self._call_soon(partial(self._on_outcomes, outcomes))

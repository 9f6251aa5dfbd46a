"""The scheduler thread, and the one boundary between it and the event loop.

Sequences come in through a queue. What a step produces goes out in one call on the loop. The
thread never waits for the loop, so a slow reader cannot hold it up.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeAlias

import anyio

from engine._api.errors import EngineError, StartupError, summarise
from engine._api.results import Output, Stats
from engine._api.settings import Settings
from engine._runtime.heap import trim_heap
from engine._scheduler.pace import Pace
from engine._scheduler.scheduler import Scheduler
from engine._scheduler.sequence import PENDING, Flight, Sequence, Tile
from media import loop_caller

if TYPE_CHECKING:
    from engine._runner.cpu import Runner

# None says that a sequence which asked only for embeddings now has them.
Outcome: TypeAlias = Output | EngineError | None
_Command: TypeAlias = tuple[Callable[[Scheduler, Sequence], None], Sequence]
_TRIM_AFTER = 2  # seconds without work
_JOIN_SECONDS = 10  # a download or a hung device cannot be interrupted

log = logging.getLogger("foveal")


class _Stop(BaseException):
    """Unwinds the thread from wherever it is. With a cause, that is a fatal error."""


class _Unwanted(BaseException):
    """Unwinds a tower whose tile nobody waits for any more."""


class DeviceThread:
    """Public methods and all callbacks run on the loop, except `busy_workers`."""

    def __init__(
        self,
        settings: Settings,
        threads: int,
        *,
        busy_workers: Callable[[], int],
        on_outcomes: Callable[[list[tuple[Sequence, Outcome]]], None],
        on_fatal: Callable[[BaseException], None],
        on_encoded: Callable[[float], None],
    ) -> None:
        self._settings = settings
        self._threads = threads
        self._busy_workers = busy_workers
        self._on_outcomes, self._on_fatal, self._on_encoded = on_outcomes, on_fatal, on_encoded
        self._inbox: SimpleQueue[_Command | None] = SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._main, name="foveal-scheduler", daemon=True)
        self._call_soon = loop_caller()
        self._loaded, self._ended = anyio.Event(), anyio.Event()
        self._load_error: BaseException | None = None
        self._pace = Pace()
        self._tile: Tile | None = None
        self._flight: Flight | None = None
        self._tiles = self._generated = 0
        # Written by the thread alone, each in one assignment; read by the loop.
        self.stats = Stats()
        self.progress = 0
        self.working = False

    async def start(self) -> Runner:
        """Load the model. Of the runner, other threads may use only what never changes."""
        self._thread.start()
        await self._loaded.wait()
        if isinstance(error := self._load_error, StartupError):
            raise error
        if error is not None:
            model = self._settings.model
            raise StartupError(f"model: cannot load {model!r}: {summarise(error)}") from error
        return self._runner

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
        except BaseException as raised:
            error = raised.__cause__ if isinstance(raised, _Stop) else raised
            if error is not None and hasattr(self, "_scheduler"):
                self._call_soon(partial(self._on_fatal, error))
            else:
                self._load_error = error
        finally:
            self.stats = _emptied(self.stats)
            self._flight = None
            for name in ("_runner", "_scheduler"):  # frees the caches now, not at a collection
                vars(self).pop(name, None)
            self._call_soon(self._loaded.set)
            self._call_soon(self._ended.set)

    def _load_and_serve(self) -> None:
        # Importing torch takes seconds, which the loop must not wait for.
        from engine._runner.cpu import open_runner

        settings = self._settings
        with open_runner(settings, self._threads, self._check_stopping, self._pause) as runner:
            self._runner = runner
            self._scheduler = scheduler = Scheduler(
                runner.blocks,
                settings.max_num_seqs,
                settings.max_num_batched_tokens,
                settings.encoder_cache_bytes,
            )
            trim_heap()
            self._report([])
            self._call_soon(self._loaded.set)
            while True:
                self._read_inbox(wait=scheduler.idle and self._flight is None)
                if (tile := scheduler.next_tile()) is not None:
                    self._encode(scheduler.tiles_after(tile, runner.encoder_budget))
                if tile is None or not runner.paced:
                    self._step()

    def _check_stopping(self) -> None:
        if self._stopping:
            raise _Stop

    def _read_inbox(self, wait: bool) -> bool:
        """Whether there was anything in it."""
        self._check_stopping()
        if self._inbox.empty() and not wait:
            return False
        self.working = not wait
        while wait or not self._inbox.empty():
            command, wait, self.working = self._next_command(), False, True
            if command is None:
                raise _Stop
            action, sequence = command
            action(self._scheduler, sequence)
        self._report([])
        return True

    def _next_command(self) -> _Command | None:
        try:
            return self._inbox.get(timeout=_TRIM_AFTER)
        except Empty:
            trim_heap()
        return self._inbox.get()

    def _encode(self, tiles: list[Tile]) -> None:
        scheduler, started, self._tile = self._scheduler, time.monotonic(), tiles[0]
        outcomes: list[tuple[Sequence, Outcome]] = []
        singly = False
        try:
            encoded = self._runner.encode(tiles)
        except _Unwanted:
            pass
        except Exception as error:
            if self._runner.is_device_error(error):
                raise
            singly = len(tiles) > 1
            if not singly:
                outcomes = self._fail(scheduler.wanting(tiles[0].key), error)
        else:
            self._tiles += len(tiles)
            for tile, embeddings in zip(tiles, encoded, strict=True):
                scheduler.finish_tile(tile.key, embeddings)
            self._call_soon(partial(self._on_encoded, time.monotonic() - started))
        self._tile = None
        self.progress += 1
        self._report(outcomes)
        # Out here, where the error no longer holds the batch's memory, to find whose it was.
        for tile in tiles if singly else ():
            if scheduler.is_wanted(tile.key):
                self._encode([tile])

    def _pause(self) -> None:
        """Between two layers of a tower: notice aborts, and keep the streams flowing."""
        assert self._tile is not None
        self.progress += 1
        scheduler = self._scheduler
        try:
            while True:
                if self._read_inbox(wait=False) and not scheduler.is_wanted(self._tile.key):
                    raise _Unwanted
                if not (self._pace.step_is_due() or scheduler.prompt_precedes_tiles()):
                    return
                if not self._step():
                    return
        except Exception as error:  # not the tower's, so it must not pass for one request's
            raise _Stop from error

    def _step(self) -> bool:
        """Whether there was anything to compute."""
        scheduler, runner, flight = self._scheduler, self._runner, None
        limit = self._pace.prefill_limit(scheduler.has_streams) if runner.paced else sys.maxsize
        if work := scheduler.schedule(limit):
            # A short kernel cannot wait for a thread that shares its core with a media worker.
            runner.ops.use_threads(max(1, self._threads - self._busy_workers()))
            with self._pace.step(sum(count for _, count in work)):
                flight = runner.step(work)
            runner.ops.use_threads(self._threads)
            self.progress += 1
        outcomes = self._land()  # the step before, so that every token is known from here on
        for sequence, count in work:
            if not sequence.left:
                scheduler.advance(sequence, count)
        if flight is not None:
            self._flight = flight
            for sequence in flight.choices:
                sequence.tokens.append(PENDING)
            if not flight.lingers:
                outcomes += self._land()
        if work or outcomes or scheduler.encoded:
            self._report(outcomes)
        return bool(work)

    def _land(self) -> list[tuple[Sequence, Outcome]]:
        """Read the tokens of the step in flight, if there is one."""
        flight, self._flight = self._flight, None
        outcomes: list[tuple[Sequence, Outcome]] = []
        for sequence, choose in flight.choices.items() if flight else ():
            if sequence.left or sequence.reply is None:
                continue
            try:
                output = sequence.reply.next(choose(), sequence.cached or 0)
            except Exception as error:
                if self._runner.is_device_error(error):
                    raise
                outcomes += self._fail([sequence], error)
                continue
            sequence.tokens[-1] = output.token_ids[0]
            self._generated += 1
            outcomes.append((sequence, output))
            if output.finish_reason:
                self._scheduler.remove(sequence)
        return outcomes

    def _fail(self, sequences: list[Sequence], error: Exception) -> list[tuple[Sequence, Outcome]]:
        if not isinstance(error, EngineError):
            log.error("A request failed on the device", exc_info=error)
        for sequence in sequences:
            self._scheduler.remove(sequence)
        return [
            (sequence, error if isinstance(error, EngineError) else EngineError(summarise(error)))
            for sequence in sequences
        ]

    def _report(self, outcomes: list[tuple[Sequence, Outcome]]) -> None:
        """The counts go first, so whoever has seen a reply end also sees its blocks freed."""
        scheduler = self._scheduler
        outcomes += [(sequence, None) for sequence in scheduler.encoded]
        scheduler.encoded.clear()
        self.stats = Stats(
            requests_running=len(scheduler.running),
            requests_waiting=len(scheduler.waiting) + len(scheduler.encoding),
            kv_blocks_in_use=scheduler.blocks.in_use,
            kv_blocks_cached=scheduler.blocks.cached,
            kv_blocks_capacity=scheduler.blocks.capacity,
            encoder_cache_bytes=scheduler.encoder_cache.bytes,
            prompt_tokens_total=scheduler.prompt_tokens,
            cached_tokens_total=scheduler.cached_tokens,
            generated_tokens_total=self._generated,
            preemptions_total=scheduler.preemptions,
            encoder_tiles_total=self._tiles,
            encoder_cache_hits_total=scheduler.encoder_cache.hits,
        )
        if outcomes:
            self._call_soon(partial(self._on_outcomes, outcomes))


def _emptied(stats: Stats) -> Stats:
    totals = [name for name in Stats.__struct_fields__ if name.endswith("_total")]
    return Stats(**{name: getattr(stats, name) for name in totals})

"""The scheduler thread, and the one boundary between it and the event loop.

Sequences come in through a queue. What a step produces goes out in one call on the loop. The
thread never waits for the loop, so a slow reader cannot hold it up.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeAlias

import anyio

from engine._errors import EngineError, StartupError, summarise
from engine._pace import Pace
from engine._results import Output, Stats
from engine._scheduler import Scheduler
from engine._sequence import Sequence, Tile
from engine._settings import Settings
from media import loop_caller

if TYPE_CHECKING:
    from engine._runner import Runner

# None says that a sequence which asked only for embeddings now has them.
Outcome: TypeAlias = Output | EngineError | None
_Command: TypeAlias = tuple[Callable[[Scheduler, Sequence], None], Sequence]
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
            for name in ("_runner", "_scheduler"):  # frees the caches now, not at a collection
                vars(self).pop(name, None)
            self._call_soon(self._loaded.set)
            self._call_soon(self._ended.set)

    def _load_and_serve(self) -> None:
        # Importing torch takes seconds, which the loop must not wait for.
        from engine._runner import open_runner

        settings = self._settings
        with open_runner(settings, self._threads, self._check_stopping, self._pause) as runner:
            self._runner = runner
            self._scheduler = scheduler = Scheduler(
                runner.blocks,
                settings.max_num_seqs,
                settings.max_num_batched_tokens,
                settings.encoder_cache_bytes,
            )
            self._report([])
            self._call_soon(self._loaded.set)
            while True:
                self._read_inbox(wait=scheduler.idle)
                self._tile = scheduler.next_tile()
                if self._tile is not None:
                    self._encode()
                else:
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
            command, wait, self.working = self._inbox.get(), False, True
            if command is None:
                raise _Stop
            action, sequence = command
            action(self._scheduler, sequence)
        self._report([])
        return True

    def _encode(self) -> None:
        assert self._tile is not None
        scheduler, key, started = self._scheduler, self._tile.key, time.monotonic()
        outcomes: list[tuple[Sequence, Outcome]] = []
        try:
            embeddings = self._runner.encode(self._tile)
        except _Unwanted:
            pass
        except Exception as error:
            if self._runner.is_device_error(error):
                raise
            outcomes = self._fail(scheduler.wanting(key), error)
        else:
            self._tiles += 1
            scheduler.finish_tile(key, embeddings)
            self._call_soon(partial(self._on_encoded, time.monotonic() - started))
        self._tile = None
        self.progress += 1
        self._report(outcomes)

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
        scheduler = self._scheduler
        work = scheduler.schedule(self._pace.prefill_limit(scheduler.has_streams))
        outcomes: list[tuple[Sequence, Outcome]] = []
        if work:
            # A short kernel cannot wait for a thread that shares its core with a media worker.
            self._runner.ops.use_threads(max(1, self._threads - self._busy_workers()))
            with self._pace.step(sum(count for _, count in work)):
                caught_up = self._runner.step(work)
            self._runner.ops.use_threads(self._threads)
            for sequence, count in work:
                scheduler.advance(sequence, count)
            for sequence, logits in caught_up:
                assert sequence.reply is not None
                try:
                    output = sequence.reply.next(
                        sequence.reply.sampler.choose(logits), sequence.cached or 0
                    )
                except Exception as error:
                    outcomes += self._fail([sequence], error)
                    continue
                sequence.tokens += output.token_ids
                self._generated += 1
                outcomes.append((sequence, output))
                if output.finish_reason:
                    scheduler.remove(sequence)
            self.progress += 1
        if work or scheduler.encoded:
            self._report(outcomes)
        return bool(work)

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

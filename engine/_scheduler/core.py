"""The engine's inner loop: shares the device between steps and the encoder."""

import logging
import sys
import time
from collections.abc import Callable
from typing import TypeAlias

from engine._api.errors import EngineError, summarise
from engine._api.results import Output, Stats
from engine._api.settings import Settings
from engine._runner.protocol import ReadProbes, ReadSamples, Runner
from engine._scheduler.pace import Pace
from engine._scheduler.scheduler import Scheduler
from engine._scheduler.sequence import Sequence
from engine._scheduler.step_builder import build_probes, build_step

# None says that a sequence which asked for no reply has its embeddings, or its readout.
Outcomes: TypeAlias = list[tuple[Sequence, Output | EngineError | None]]

_POLL_SECONDS = 0.0002


class EngineCore:
    """An error that it raises is fatal. One of a single request becomes that one's outcome."""

    def __init__(self, runner: Runner, settings: Settings, on_encoded: Callable[[float], None]):
        self.scheduler = Scheduler(
            runner.blocks,
            runner.layout,
            settings.max_num_seqs,
            settings.max_num_batched_tokens,
            runner.encoder.cache_bytes,
        )
        self._runner, self._encoder, self._on_encoded = runner, runner.encoder, on_encoded
        self._pace = Pace()
        self._unread: tuple[list[Sequence], ReadSamples] | None = None  # of the last step
        self._probed: tuple[list[Sequence], ReadProbes] | None = None
        self._outcomes: Outcomes = []
        self._tiles = self._generated = 0

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not (self._unread or self._probed or self._encoder.pending())

    def turn(self) -> bool:
        """Do a short piece of work. False if there was none to do."""
        scheduler, pace = self.scheduler, self._pace
        for key in self._encoder.pending():
            if not any(scheduler.wanting(key)):
                self._encoder.cancel(key)
        if self._runner.asynchronous:
            if not (worked := self._encode() | self._step(sys.maxsize)) and self._encoder.pending():
                time.sleep(_POLL_SECONDS)  # only the tower is at work
            return worked
        due = not scheduler.encoding or pace.step_is_due() or scheduler.prompt_precedes_tiles()
        return (due and self._step(pace.prefill_limit(scheduler.has_streams))) or self._encode()

    def _encode(self, again: bool = True) -> bool:
        scheduler, encoder = self.scheduler, self._encoder
        if not encoder.pending():
            if self._runner.asynchronous and scheduler.has_encoded_enough():
                return False
            if not (tiles := scheduler.next_tiles(encoder.budget, encoder.towers)):
                return False
            encoder.submit(tiles)
            self._submitted_at = time.monotonic()
        if (results := encoder.poll()) is None:
            return False
        for key, result in results.items():
            if isinstance(result, Exception):
                self._fail(list(scheduler.wanting(key)), result)
            else:
                scheduler.finish_tile(key, result)
                self._on_encoded(time.monotonic() - self._submitted_at)
                self._tiles += 1
        if results and again and self._runner.asynchronous:  # or the tower waits for a step
            self._encode(again=False)
        return True

    def _step(self, prefill_limit: int) -> bool:
        runner = self._runner
        if not (scheduled := self.scheduler.schedule(prefill_limit)):
            return self._read_step()
        step, sampled = build_step(scheduled)
        try:
            with self._pace.step(len(step.token_ids)):
                runner.execute(step)
                probes = build_probes(scheduled)
                probed = (list(probes), runner.probe(list(probes.values()))) if probes else None
        except MemoryError as error:  # the rest try again without the one that asks the most
            self._read_step()
            victim, _ = max(
                scheduled, key=lambda pair: (pair[1], pair[0].priority, pair[0].arrival)
            )
            self._fail([] if victim.finished else [victim], error)
            for sequence, _ in scheduled if runner.layout.state_blocks else ():
                if not sequence.finished:  # some of its layers' states may have moved on
                    self.scheduler.preempt(sequence)
            return True
        self._read_step()  # of the step before, so that every token is known from here on
        self._probed = probed
        if sampled:
            samplers = [None if s.finished or not s.reply else s.reply.sampler for s in sampled]
            self._unread = sampled, runner.sample(samplers)
        advance = self.scheduler.kv_cache.advance
        for sequence, count in scheduled:
            if not sequence.finished:
                advance(sequence, count)
        for index, sequence in enumerate(sampled):
            sequence.tokens.append(-1 - index)
        if not runner.asynchronous:
            self._read_step()
        return True

    def _read_step(self) -> bool:
        return self._read_probes() | self._read_samples()  # a first token comes with its readout

    def _read_probes(self) -> bool:
        if self._probed is None:
            return False
        (sequences, read), self._probed = self._probed, None
        for sequence, reading in zip(sequences, read(), strict=True):
            if sequence.finished or sequence.readout is None:
                continue
            try:
                if isinstance(reading, Exception):
                    raise reading
                if sequence.readout.take(reading) and sequence.reply is None:
                    self.scheduler.remove(sequence)
                    self._outcomes.append((sequence, None))
            except Exception as error:
                self._fail([sequence], error)
        return True

    def _read_samples(self) -> bool:
        if self._unread is None:
            return False
        (sequences, read), self._unread = self._unread, None
        for sequence, sample in zip(sequences, read(), strict=True):
            if sequence.finished or sequence.reply is None:
                continue
            try:
                if isinstance(sample, Exception):
                    raise sample
                output = sequence.reply.next(sample, sequence.cached or 0)
            except Exception as error:
                self._fail([sequence], error)
                continue
            sequence.tokens[-1] = sample.token
            self._generated += 1
            self._outcomes.append((sequence, output))
            if output.finish_reason:
                self.scheduler.remove(sequence)
        return True

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        if not isinstance(error, EngineError):
            logging.getLogger("foveal").error("A request failed on the device", exc_info=error)
        for sequence in sequences:
            self.scheduler.remove(sequence)
            told = error if isinstance(error, EngineError) else EngineError(summarise(error))
            self._outcomes.append((sequence, told))

    def take_outcomes(self) -> Outcomes:
        outcomes, self._outcomes = self._outcomes, []
        outcomes += [(sequence, None) for sequence in self.scheduler.encoded]
        self.scheduler.encoded.clear()
        return outcomes

    def stats(self) -> Stats:
        scheduler, pool = self.scheduler, self.scheduler.kv_cache.pool
        return Stats(
            requests_running=len(scheduler.running),
            requests_waiting=len(scheduler.waiting) + len(scheduler.encoding),
            kv_blocks_in_use=pool.in_use,
            kv_blocks_cached=pool.cached,
            kv_blocks_capacity=pool.capacity,
            encoder_cache_bytes=int(scheduler.encoder_cache.currsize),
            prompt_tokens_total=scheduler.prompt_tokens,
            cached_tokens_total=scheduler.cached_tokens,
            generated_tokens_total=self._generated,
            preemptions_total=scheduler.preemptions,
            encoder_tiles_total=self._tiles,
            encoder_cache_hits_total=scheduler.encoder_hits,
        )

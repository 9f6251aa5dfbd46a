"""The engine's inner loop: shares the device between steps and the encoder."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

from engine._api.results import Stats
from engine._api.settings import Settings
from engine._models.step import HostStep
from engine._runner.protocol import Runner
from engine._sampling.sampler import Sample
from engine._scheduler.masks import MaskScheduler
from engine._scheduler.outcomes import Collector
from engine._scheduler.pace import Pace
from engine._scheduler.scheduler import Scheduled, Scheduler
from engine._scheduler.sequence import Sequence
from engine._scheduler.speculation import Speculation
from engine._scheduler.step_builder import build_drafting, build_queries, build_step, with_drafts

_POLL_SECONDS = 0.0002


class EngineCore:
    """An error that it raises is fatal."""

    def __init__(self, runner: Runner, settings: Settings, on_encoded: Callable[[float], None]):
        self.scheduler = Scheduler(
            runner.blocks,
            runner.layout,
            settings.max_num_seqs,
            settings.max_num_batched_tokens,
            runner.encoder.cache_bytes,
        )
        self._runner, self._encoder, self._on_encoded = runner, runner.encoder, on_encoded
        self._pace = Pace(least_alone=runner.least_prompt)
        self._speculation = Speculation(runner, self.scheduler.kv_cache, settings)
        self._masks = MaskScheduler()
        self.collector = Collector(runner, self.scheduler, self._masks)
        self._tiles = 0

    def close(self) -> None:
        self._masks.close()

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not (self.collector.waiting or self._encoder.pending())

    def turn(self) -> bool:
        """Do a short piece of work. False if there was none to do."""
        scheduler, pace = self.scheduler, self._pace
        for key in self._encoder.pending():
            if not any(scheduler.wanting(key)):
                self._encoder.cancel(key)
        if self._runner.asynchronous:
            encoded = self._encode()
            stepped = self._step(sys.maxsize)
            worked = encoded or stepped
        else:
            due = not scheduler.encoding or pace.step_is_due() or scheduler.prompt_precedes_tiles()
            worked = due and self._step(pace.prefill_limit(scheduler.has_streams))
            if not worked:
                worked = self._encode()
        if not worked and (self._encoder.pending() or self._masks.has_late_masks):
            time.sleep(_POLL_SECONDS)  # Only the tower or a mask worker is at work.
        return worked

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
                self.collector.fail(list(scheduler.wanting(key)), result)
            else:
                scheduler.finish_tile(key, result)
                self._on_encoded(time.monotonic() - self._submitted_at)
                self._tiles += 1
        if results and again and self._runner.asynchronous:  # or the tower waits for a step
            self._encode(again=False)
        return True

    def _step(self, prefill_limit: int) -> bool:
        runner, collector = self._runner, self.collector
        scheduled = self.scheduler.schedule(prefill_limit)
        self._masks.begin_step()
        # On a GPU, masks have to wait until the last step's tokens have been read.
        masks_later = collector.waiting
        sitting_out = self._masks.blocked if masks_later else self._masks.prepare
        delayed = sitting_out(each for each, _ in scheduled)
        if delayed:
            scheduled = [(each, count) for each, count in scheduled if each not in delayed]
        if not scheduled:
            return collector.read()
        drafts = self._speculation.plan(scheduled)
        scheduled = with_drafts(scheduled, drafts)
        step, sampled = build_step(scheduled, drafts)
        try:
            with self._pace.step(len(step.token_ids)):
                runner.execute(step)
                queries = build_queries(scheduled)
                queried = (list(queries), runner.query(list(queries.values()))) if queries else None
        except MemoryError as error:  # the rest try again without the one that asks the most
            collector.read()
            victim, _ = max(
                scheduled, key=lambda pair: (pair[1], pair[0].priority, pair[0].arrival)
            )
            collector.fail([] if victim.finished else [victim], error)
            for sequence, _ in scheduled if runner.layout.state_blocks else ():
                if not sequence.finished:  # some of its layers' states may have moved on
                    self.scheduler.preempt(sequence)
            return True
        collector.read()  # of the step before, so that every token is known from here on
        collector.queried = queried
        delayed = self._masks.prepare(sampled) if masks_later else set()
        rows = [None if sequence in delayed else sequence for sequence in sampled]
        if not drafts:
            collector.sample(rows)
        for sequence, count in scheduled:
            if not (sequence.finished or sequence in drafts or sequence in delayed):
                self.scheduler.kv_cache.advance(sequence, count)
        if drafts:
            collector.verify(sampled, drafts, delayed)
        else:
            for index, sequence in enumerate(sampled):
                if sequence not in delayed:  # Before `advance`, it would enter a block's hash.
                    sequence.tokens.append(-1 - index)
            if not runner.asynchronous:
                collector.read()
        if runner.has_draft_head:
            self._run_draft_head(step, scheduled, [sequence for sequence in rows if sequence])
        if runner.layout.state_blocks:
            # A later step computes a delayed token again, but a recurrent state has moved past it.
            for sequence in delayed:
                self.scheduler.preempt(sequence)
        return True

    def _run_draft_head(
        self, step: HostStep, scheduled: Scheduled, sampled: list[Sequence]
    ) -> None:
        """It has keys of its own, so it follows every step, whether or not it is asked to guess."""
        if wanting := self._speculation.wanting_head(sampled):
            self.collector.read()
            wanting = [sequence for sequence in wanting if not sequence.finished]
        with suppress(MemoryError):  # its later guesses will be worse
            self._runner.execute(build_drafting(step, scheduled, wanting))
            samples = self._runner.sample([None] * len(wanting))() if wanting else []
            for sequence, sample in zip(wanting, samples, strict=True):
                if sequence.reply and isinstance(sample, Sample):
                    sequence.reply.drafter.suggest(len(sequence.tokens), sample.token)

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
            generated_tokens_total=self.collector.generated,
            preemptions_total=scheduler.preemptions,
            encoder_tiles_total=self._tiles,
            encoder_cache_hits_total=scheduler.encoder_hits,
            drafts_total=self.collector.drafts,
            draft_tokens_total=self.collector.drafted,
            accepted_tokens_total=self.collector.accepted,
        )

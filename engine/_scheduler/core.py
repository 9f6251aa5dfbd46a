"""The engine's core: a scheduler and a runner, and the loop that drives them.

The scheduler thread calls `turn` for as long as there is work. `loops.py` says what a turn does,
and `executor.py` how a step runs.
"""

import time
from collections.abc import Callable

from engine._api.results import Stats
from engine._api.settings import Settings
from engine._runner.protocol import Runner
from engine._scheduler.encoder_driver import EncoderDriver
from engine._scheduler.executor import StepExecutor
from engine._scheduler.loops import OverlappedLoop, PacedLoop
from engine._scheduler.masks import MaskScheduler
from engine._scheduler.outcomes import OutcomeQueue
from engine._scheduler.pace import Pace
from engine._scheduler.scheduler import Scheduler

_POLL_SECONDS = 0.0002


class EngineCore:
    """Takes sequences in through `scheduler`, and gives their results out through `outcomes`.

    An error that one of its methods raises is fatal to the engine.
    """

    def __init__(
        self, runner: Runner, settings: Settings, on_encoded: Callable[[float], None]
    ) -> None:
        self.scheduler = Scheduler(
            num_blocks=runner.num_blocks,
            layout=runner.layout,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens,
            encoder_cache_bytes=runner.encoder.cache_bytes,
        )
        self.outcomes = OutcomeQueue(self.scheduler)
        self._masks = MaskScheduler()
        self._encoder = EncoderDriver(runner.encoder, self.scheduler, self.outcomes, on_encoded)
        self._executor = StepExecutor(runner, self.scheduler, self._masks, self.outcomes, settings)
        self._loop: PacedLoop | OverlappedLoop
        if runner.asynchronous:
            self._loop = OverlappedLoop(self.scheduler, self._executor, self._encoder)
        else:
            self._loop = PacedLoop(self.scheduler, self._executor, self._encoder, Pace())

    def close(self) -> None:
        self._masks.close()

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not (self._loop.has_step_in_flight or self._encoder.busy)

    def turn(self) -> bool:
        """Do a short piece of work, and return whether there was any."""
        self._encoder.cancel_abandoned_tiles()
        worked = self._loop.turn()
        if not worked and (self._encoder.busy or self._masks.has_late_masks):
            time.sleep(_POLL_SECONDS)  # Only the encoder or a mask worker is at work.
        return worked

    def stats(self) -> Stats:
        scheduler = self.scheduler
        pool = scheduler.kv_cache.pool
        verifier = self._executor.verifier
        return Stats(
            requests_running=len(scheduler.running),
            requests_waiting=len(scheduler.waiting) + len(scheduler.encoding),
            kv_blocks_in_use=pool.num_used_blocks,
            kv_blocks_cached=pool.num_evictable_blocks,
            kv_blocks_capacity=pool.num_blocks,
            encoder_cache_bytes=int(scheduler.encoder_cache.currsize),
            prompt_tokens_total=scheduler.prompt_tokens_total,
            cached_tokens_total=scheduler.cached_tokens_total,
            generated_tokens_total=self.outcomes.num_generated_tokens,
            preemptions_total=scheduler.num_preemptions,
            encoder_tiles_total=self._encoder.num_encoded_tiles,
            encoder_cache_hits_total=scheduler.num_encoder_cache_hits,
            drafts_total=verifier.num_drafts,
            draft_tokens_total=verifier.num_draft_tokens,
            accepted_tokens_total=verifier.num_accepted_tokens,
        )

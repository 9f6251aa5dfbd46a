"""The two ways to share a device between steps and the encoder. They run on the scheduler thread.

Each `turn` does a short piece of work and returns whether there was any. Between turns, the thread
takes in new and aborted sequences.
"""

import sys

from engine._scheduler.encoder_driver import EncoderDriver, EncoderProgress
from engine._scheduler.executor import StepExecutor
from engine._scheduler.pace import Pace
from engine._scheduler.plan import StepInFlight
from engine._scheduler.scheduler import Scheduler


class PacedLoop:
    """The CPU's loop. A turn is either one whole step or one slice of the encoder's work."""

    has_step_in_flight = False

    def __init__(
        self, scheduler: Scheduler, executor: StepExecutor, encoder: EncoderDriver, pace: Pace
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._encoder = encoder
        self._pace = pace

    def turn(self) -> bool:
        if self._step_is_due() and self._step():
            return True
        return self._encoder.advance() is not EncoderProgress.NONE

    def _step_is_due(self) -> bool:
        if not self._scheduler.encoding:
            return True
        if self._pace.step_is_due(self._scheduler.num_decodes):
            return True
        return self._scheduler.prefill_precedes_encoder()

    def _step(self) -> bool:
        max_prefill_tokens = self._pace.prefill_limit(self._scheduler.num_decodes)
        plan = self._executor.plan(max_prefill_tokens, previous=None)
        if plan is None:
            return False
        has_prefill = not all(sequence.is_decoding for sequence in plan.num_scheduled_tokens)
        started_at = self._pace.clock()
        step = self._executor.launch(plan, previous=None)
        if step.error is None:
            self._pace.record_step(len(step.inputs.token_ids), has_prefill, started_at)
        self._executor.commit(step)
        self._executor.collect(step)
        self._executor.run_mtp_head(step)
        return True


class OverlappedLoop:
    """The GPU's loop. The host reads each step's tokens while the device runs the next step.

        host:    launch 2, collect 1, commit 2, plan 3, launch 3, collect 2, commit 3, ...
        device:  ... step 1 | step 2                    | step 3 ...

    So a sequence is scheduled once more after its last token, and that extra token is dropped. The
    encoder has a CUDA stream of its own, and runs beside the steps.
    """

    def __init__(
        self, scheduler: Scheduler, executor: StepExecutor, encoder: EncoderDriver
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._encoder = encoder
        self._in_flight: StepInFlight | None = None

    @property
    def has_step_in_flight(self) -> bool:
        return self._in_flight is not None

    def turn(self) -> bool:
        progress = self._advance_encoder()
        if progress is EncoderProgress.TILES_ENDED:
            self._advance_encoder()  # Otherwise the encoder would idle for the length of a step.
        stepped = self._step()
        return stepped or progress is not EncoderProgress.NONE

    def _advance_encoder(self) -> EncoderProgress:
        if not self._encoder.busy and self._scheduler.encoder_is_too_far_ahead():
            return EncoderProgress.NONE
        return self._encoder.advance()

    def _step(self) -> bool:
        previous = self._in_flight
        self._in_flight = None
        plan = self._executor.plan(sys.maxsize, previous)
        step = self._executor.launch(plan, previous) if plan else None
        if previous is not None:
            self._executor.collect(previous)
        if step is None:
            return previous is not None
        self._executor.commit(step)
        self._executor.run_mtp_head(step)
        if step.has_unread_results:
            self._in_flight = step
        return True

"""Takes a step through its four phases. It runs on the scheduler thread.

1. `plan` chooses the sequences, their numbers of tokens, and any draft tokens.
2. `launch` starts the forward pass, and returns the step in flight.
3. `commit` starts the sampling, and advances the KV cache past the step's tokens.
4. `collect` waits for the samples, and appends them to their sequences.

No other module appends a token or advances the cache. Committing may wait briefly for grammars'
masks, but not for the device. So the next step can be planned and launched before this one is
collected, and `loops.py` has both orders. A step with drafts is the exception: only its samples
tell how far the cache may advance, so `commit` reads them, and leaves nothing to collect.
"""

from engine._api.settings import Settings
from engine._runner.protocol import Runner
from engine._sampling.sampler import Sample, Sampler
from engine._scheduler.masks import MaskScheduler
from engine._scheduler.outcomes import OutcomeQueue
from engine._scheduler.plan import StepInFlight, StepPlan
from engine._scheduler.scheduler import Scheduler
from engine._scheduler.sequence import Sequence
from engine._scheduler.speculation.mtp_head import MtpHead
from engine._scheduler.speculation.planner import DraftPlanner
from engine._scheduler.speculation.verifier import DraftVerifier
from engine._scheduler.step_builder import build_step, take_queries


class StepExecutor:
    """Runs the scheduler's steps on a runner, and applies their results to the sequences."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        masks: MaskScheduler,
        outcomes: OutcomeQueue,
        settings: Settings,
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._kv_cache = scheduler.kv_cache
        self._masks = masks
        self._outcomes = outcomes
        self._draft_planner = DraftPlanner(runner, scheduler.kv_cache, settings)
        self._mtp_head = MtpHead(runner, self._draft_planner) if runner.has_draft_head else None
        self.verifier = DraftVerifier(runner, masks, self._append_token)

    def plan(self, max_prefill_tokens: int, previous: StepInFlight | None) -> StepPlan | None:
        """Return the next step's work, or None if no sequence can run.

        `previous` is the step that has not been collected yet, if any. Grammars have not seen its
        tokens, so their masks are then left for `commit`.
        """
        # Sequences that wait for a late mask must not use up the budget that others need.
        blocked = self._masks.blocked(self._scheduler.running)
        num_scheduled_tokens = self._scheduler.schedule(max_prefill_tokens, blocked)
        self._masks.begin_step()
        if previous is None:
            without_mask = self._masks.prepare(num_scheduled_tokens)
        else:
            without_mask = self._masks.blocked(num_scheduled_tokens)
        for sequence in without_mask:
            del num_scheduled_tokens[sequence]
        if not num_scheduled_tokens:
            return None
        drafts = self._draft_planner.plan(num_scheduled_tokens)
        for sequence, draft in drafts.items():
            num_scheduled_tokens[sequence] += len(draft)
        return StepPlan(num_scheduled_tokens, drafts, masks_prepared=previous is None)

    def launch(self, plan: StepPlan, previous: StepInFlight | None) -> StepInFlight:
        """Start the forward pass. The device takes any pending tokens from the previous step."""
        pending_rows = previous.pending_rows if previous else {}
        inputs, sampling = build_step(plan, pending_rows)
        step = StepInFlight(plan, inputs, sampling)
        try:
            self._runner.execute(inputs)
        except MemoryError as error:
            step.error = error
            return step
        if inputs.queried:
            queries = take_queries(plan)
            if queries:
                step.pooling = list(queries)
                step.read_queries = self._runner.query(list(queries.values()))
        return step

    def commit(self, step: StepInFlight) -> None:
        """Sample the step and advance the KV cache. Every earlier step must have been collected.

        If the launch ran out of memory, one of the step's sequences fails instead.
        """
        if step.error is not None:
            self._recover_from_out_of_memory(step.plan, step.error)
            return
        # A sequence whose mask is late gets no token now. It computes the same tokens again later.
        without_mask = set() if step.plan.masks_prepared else self._masks.prepare(step.sampling)
        if step.plan.drafts:
            # Verifying can end a sequence, which must have cached its last blocks by then.
            self._advance_cache(step.plan, excluding=without_mask.union(step.plan.drafts))
            self._verify_drafts(step, without_mask)
        else:
            # Sampling goes first, so that a GPU has it queued while the host hashes blocks.
            self._start_sampling(step, without_mask)
            self._advance_cache(step.plan, excluding=without_mask)
        if without_mask:
            step.sampling = [sequence for sequence in step.sampling if sequence not in without_mask]
            self._preempt_if_recurrent(list(without_mask))

    def collect(self, step: StepInFlight) -> None:
        """Wait for the step's results, and append its tokens. A second call does nothing."""
        self._collect_queries(step)  # A reply's first output carries its prompt logprobs.
        if step.read_samples is None:
            return
        samples = step.read_samples()
        for sequence, row in step.pending_rows.items():
            sequence.num_pending_tokens = 0
            if sequence.finished:
                continue  # It was aborted, or reached its end in the step before.
            if not self._append_token(sequence, samples[row]):
                self._scheduler.remove(sequence)
        step.pending_rows = {}
        step.read_samples = None

    def run_mtp_head(self, step: StepInFlight) -> None:
        """Run the model's MTP head over a committed step, if it has one.

        This must precede the next `plan`. The head writes to all of the step's blocks, and those of
        a sequence that has since ended or been preempted must not have a new owner yet.
        """
        if self._mtp_head is None or step.error is not None:
            return
        drafting = self._mtp_head.choose_sequences(step)
        if drafting:
            self.collect(step)  # The head's samples will overwrite the step's on the device.
        self._mtp_head.run(step, drafting)

    def _advance_cache(self, plan: StepPlan, excluding: set[Sequence]) -> None:
        for sequence, num_tokens in plan.num_scheduled_tokens.items():
            if not sequence.finished and sequence not in excluding:
                self._kv_cache.advance(sequence, num_tokens)

    def _start_sampling(self, step: StepInFlight, without_mask: set[Sequence]) -> None:
        if not step.sampling:
            return
        samplers: list[Sampler | None] = []
        for row, sequence in enumerate(step.sampling):
            if sequence.finished or sequence in without_mask:
                samplers.append(None)
                continue
            assert sequence.reply is not None and sequence.num_pending_tokens == 0
            samplers.append(sequence.reply.sampler)
            sequence.num_pending_tokens = 1
            step.pending_rows[sequence] = row
        step.read_samples = self._runner.sample(samplers)

    def _verify_drafts(self, step: StepInFlight, without_mask: set[Sequence]) -> None:
        """Append the tokens of a step with drafts, and advance the cache past the accepted ones."""
        self._collect_queries(step)
        verified = self.verifier.verify(step, without_mask)
        for sequence, draft in step.plan.drafts.items():
            num_used_rows = verified.num_used_rows.get(sequence, 0)
            if sequence.finished or num_used_rows == 0:
                continue
            # A recurrent state has absorbed the whole draft. If any of it was rejected, the next
            # step starts from the saved state, and computes the accepted tokens again.
            if self._kv_cache.can_roll_back or num_used_rows == 1 + len(draft):
                self._kv_cache.advance(sequence, num_used_rows)
        for sequence in verified.ended:
            self._scheduler.remove(sequence)

    def _append_token(self, sequence: Sequence, sample: Sample | Exception) -> bool:
        """Append a sampled token, and return whether the reply goes on after it."""
        output = self._outcomes.add_sample(sequence, sample)
        if output is None:
            return False
        sequence.token_ids += output.token_ids
        return output.finish_reason is None

    def _collect_queries(self, step: StepInFlight) -> None:
        if step.read_queries is None:
            return
        for sequence, result in zip(step.pooling, step.read_queries(), strict=True):
            self._outcomes.add_query_result(sequence, result)
        step.read_queries = None

    def _recover_from_out_of_memory(self, plan: StepPlan, error: MemoryError) -> None:
        """Fail the sequence that asked for the most tokens. The others run again without it."""
        counts = plan.num_scheduled_tokens
        victim = max(counts, key=lambda other: (counts[other], other.priority, other.arrival))
        if not victim.finished:
            self._outcomes.fail([victim], error)
        self._preempt_if_recurrent(list(counts))

    def _preempt_if_recurrent(self, sequences: list[Sequence]) -> None:
        """Preempt sequences whose recurrent state has run ahead of their computed tokens."""
        if self._kv_cache.can_roll_back:
            return
        for sequence in sequences:
            if not sequence.finished:
                self._scheduler.preempt(sequence)

"""Runs a model's multi-token prediction (MTP) head after each step, on the scheduler thread."""

from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from engine._models.step import HostStep
from engine._runner.protocol import Runner
from engine._sampling.sampler import Sample
from engine._scheduler.plan import StepInFlight
from engine._scheduler.sequence import Sequence
from engine._scheduler.speculation.planner import DraftPlanner
from engine._scheduler.step_builder import MediaRows, token_ids_between


class MtpHead:
    """Drafts the token after the one that a step has just sampled.

    The head takes each row's hidden state together with the token that followed it. It has KV of
    its own, so it must see every step, whether or not any sequence wants its draft.
    """

    def __init__(self, runner: Runner, planner: DraftPlanner) -> None:
        self._runner = runner
        self._planner = planner

    def choose_sequences(self, step: StepInFlight) -> list[Sequence]:
        """Return the sequences that want a draft token after this step."""
        return self._planner.choose_for_mtp_head(step.sampling)

    def run(self, step: StepInFlight, drafting: list[Sequence]) -> None:
        """Run the head over the step's rows, and give its tokens to those sequences' drafters."""
        drafting = [sequence for sequence in drafting if not sequence.finished]
        with suppress(MemoryError):  # Only the head's later draft tokens suffer from the gap.
            self._runner.execute(_build_inputs(step, set(drafting)))
            if not drafting:
                return
            read_samples = self._runner.sample([None] * len(drafting))
            for sequence, sample in zip(drafting, read_samples(), strict=True):
                if sequence.reply is not None and isinstance(sample, Sample):
                    sequence.reply.drafter.suggest(sequence.num_tokens, sample.token)


def _build_inputs(step: StepInFlight, drafting: set[Sequence]) -> HostStep:
    """Return the step's own inputs, with each row's token replaced by the one that followed it.

    A row that was rejected, or whose sequence has ended, gets token 0.
    """
    token_ids = np.zeros_like(step.inputs.token_ids)
    media = MediaRows(len(token_ids))
    output_rows = []
    first_row = 0
    for sequence, num_tokens in step.plan.num_scheduled_tokens.items():
        if not sequence.finished:
            start = int(step.inputs.positions[first_row]) + 1
            end = start + num_tokens
            following = token_ids_between(sequence, start, end, step.pending_rows)
            token_ids[first_row : first_row + len(following)] = following
            if start < sequence.media_end:
                media.add(sequence, start, end, first_row)
            if sequence in drafting:
                output_rows.append(first_row + len(following) - 1)
        first_row += num_tokens
    return replace(
        step.inputs,
        token_ids=token_ids,
        media_rows=media.rows,
        embeddings=media.embeddings,
        output_rows=np.array(output_rows, np.int32),
        queried=False,
        drafting=True,
    )

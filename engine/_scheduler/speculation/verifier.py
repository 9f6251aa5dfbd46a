"""Decides how much of each draft is accepted. It runs on the scheduler thread.

There is no rejection sampling. Each token is sampled from the logits, and in the sampler's state,
that it would have had without a draft. A draft token only makes the next row's logits usable, if it
equals that sample. So a draft changes no token of the reply, whatever the sampling parameters.

For example, a sequence ends in "the", and its draft is "cat sat on". The step has four rows:

| Row | Input | Sample | Result                                              |
|-----|-------|--------|-----------------------------------------------------|
| 0   | the   | cat    | "cat" is appended. It equals the next row's input.  |
| 1   | cat   | lay    | "lay" is appended. It differs, so the draft ends.   |
| 2   | sat   |        | The row is unused.                                  |
| 3   | on    |        | The row is unused.                                  |

The sequence gains two tokens, and its KV cache advances past the two rows that were used.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from engine._drafting.drafter import DraftToken
from engine._outputs.reply import Reply
from engine._runner.protocol import Runner
from engine._sampling.sampler import Sample, Sampler
from engine._scheduler.masks import MaskScheduler
from engine._scheduler.plan import StepInFlight
from engine._scheduler.sequence import Sequence


@dataclass(slots=True)
class Verification:
    """What a step with drafts has come to."""

    num_used_rows: dict[Sequence, int] = field(default_factory=dict)  # Each gave one token.
    ended: list[Sequence] = field(default_factory=list)  # Their replies are over.


@dataclass(eq=False, slots=True)
class _Cursor:
    """One sequence's progress through its output rows."""

    sequence: Sequence
    reply: Reply
    draft: list[DraftToken]
    first_row: int
    num_used_rows: int = 0

    @property
    def next_row(self) -> int:
        return self.first_row + self.num_used_rows

    @property
    def end_row(self) -> int:
        return self.first_row + 1 + len(self.draft)


class DraftVerifier:
    """Samples a step in rounds, as a sampler's state may depend on the token before.

    `append_token` gives a sample to its sequence, and returns whether the reply goes on.
    """

    def __init__(
        self,
        runner: Runner,
        masks: MaskScheduler,
        append_token: Callable[[Sequence, Sample | Exception], bool],
    ) -> None:
        self.num_drafts = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self._runner = runner
        self._masks = masks
        self._append_token = append_token

    def verify(self, step: StepInFlight, without_mask: set[Sequence]) -> Verification:
        """Give each sampled sequence its tokens, with or without a draft, unless it has no mask."""
        drafts = step.plan.drafts
        self.num_drafts += len(drafts)
        self.num_draft_tokens += sum(map(len, drafts.values()))

        cursors = []
        num_rows = 0
        for sequence in step.sampling:
            assert sequence.reply is not None
            cursor = _Cursor(sequence, sequence.reply, drafts.get(sequence, []), num_rows)
            num_rows = cursor.end_row
            if not (sequence.finished or sequence in without_mask):
                cursors.append(cursor)

        verification = Verification()
        while cursors:
            cursors = self._run_round(cursors, num_rows, verification)
            # If the mask for its next token is late, the rest of a draft counts as rejected.
            late = self._masks.prepare(cursor.sequence for cursor in cursors)
            cursors = [cursor for cursor in cursors if cursor.sequence not in late]
        return verification

    def _run_round(
        self, cursors: list[_Cursor], num_rows: int, verification: Verification
    ) -> list[_Cursor]:
        """Sample at least one more row of each sequence. Return those whose draft still holds."""
        samplers: list[Sampler | None] = [None] * num_rows
        for cursor in cursors:
            sampler = cursor.reply.sampler
            end_row = cursor.end_row if self._samples_all_rows(sampler) else cursor.next_row + 1
            for row in range(cursor.next_row, end_row):
                samplers[row] = sampler
        read_samples = self._runner.sample(samplers)
        samples = read_samples()

        undecided = []
        for cursor in cursors:
            draft_holds = True
            while draft_holds and samplers[cursor.next_row] is not None:
                draft_holds = self._use_row(cursor, samples[cursor.next_row], verification)
            if draft_holds:
                undecided.append(cursor)
        return undecided

    def _samples_all_rows(self, sampler: Sampler) -> bool:
        """Return whether to sample all of a draft's rows in one round.

        Another round costs more than a row sampled in vain on a GPU, and less on a CPU.
        """
        return sampler.is_argmax or (sampler.can_sample_ahead and self._runner.asynchronous)

    def _use_row(
        self, cursor: _Cursor, sample: Sample | Exception, verification: Verification
    ) -> bool:
        """Append a row's sample, and return whether the next row may be used too."""
        rest_of_draft = cursor.draft[cursor.num_used_rows :]
        is_accepted = isinstance(sample, Sample) and cursor.reply.agrees(
            sample.token, rest_of_draft
        )
        if is_accepted:
            self.num_accepted_tokens += 1
        cursor.num_used_rows += 1
        verification.num_used_rows[cursor.sequence] = cursor.num_used_rows
        if not self._append_token(cursor.sequence, sample):
            verification.ended.append(cursor.sequence)
            return False
        return is_accepted

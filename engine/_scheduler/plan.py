"""The two records of a step: what it is to compute, and what it has left on the device.

Both belong to the scheduler thread.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from engine._drafting.drafter import DraftToken
from engine._models.step import HostStep
from engine._runner.protocol import ReadQueries, ReadSamples
from engine._scheduler.sequence import Sequence

Drafts: TypeAlias = dict[Sequence, list[DraftToken]]


@dataclass(eq=False, slots=True)
class StepPlan:
    """The work of one step. The sequences' rows follow one another in the order given here."""

    num_scheduled_tokens: dict[Sequence, int]  # These counts include the draft tokens.
    drafts: Drafts = field(default_factory=dict)
    masks_prepared: bool = True  # If false, the grammars' masks are still to be computed.


@dataclass(eq=False, slots=True)
class StepInFlight:
    """A step that has been launched, and whose results the host has not read yet.

    It owns the tokens that it samples until `StepExecutor.collect` appends them to their sequences.
    Meanwhile, a sequence only counts its token, in `num_pending_tokens`.
    """

    plan: StepPlan
    inputs: HostStep
    sampling: list[Sequence]  # These catch up in this step, and so sample a token.
    error: MemoryError | None = None  # The forward pass did not fit in memory.
    # The sequences whose poolers read this step's hidden states, and a call that waits for those.
    pooling: list[Sequence] = field(default_factory=list)
    read_queries: ReadQueries | None = None
    # The output row that holds each sequence's pending token, and a call that waits for those.
    pending_rows: dict[Sequence, int] = field(default_factory=dict)
    read_samples: ReadSamples | None = None

    @property
    def has_unread_results(self) -> bool:
        return self.read_samples is not None or self.read_queries is not None

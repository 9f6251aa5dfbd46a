"""Notes when a request passes from one stage to the next.

The event loop writes a log until it submits the sequence, and the scheduler thread from then on.
The loop may read it at any time, because an entry is added by a single append.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import pairwise

from engine._api.timing import Interval, Stage


class StageLog:
    """Holds one entry for each change of stage, and none for a token or a step."""

    __slots__ = ("_entries", "current")

    def __init__(self, entries: Sequence[tuple[Stage, float]]) -> None:
        self._entries = list(entries)  # Each is a stage, and the time at which it began.
        self.current: Stage = entries[-1][0]

    @classmethod
    def starting(cls, stage: Stage = "queue") -> StageLog:
        """Return a log whose first stage begins now."""
        return cls([(stage, time.monotonic())])

    @property
    def started_at(self) -> float:
        return self._entries[0][1]

    def enter(self, stage: Stage) -> None:
        """Start this stage now, unless it is the current one."""
        if stage != self.current:
            self.current = stage
            self._entries.append((stage, time.monotonic()))

    def copy(self) -> StageLog:
        """Return a log with the same past, for one of a request's choices."""
        return StageLog(self._entries)

    def timeline(self) -> list[Interval]:
        """Return the intervals from the start until now."""
        entries = list(self._entries)  # The copy comes first, so no entry is later than the end.
        entries.append((self.current, time.monotonic()))
        return [Interval(stage, start, end) for (stage, start), (_, end) in pairwise(entries)]

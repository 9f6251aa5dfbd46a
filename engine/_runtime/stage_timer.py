"""Times the stages of a request that come before the scheduler. It runs on the event loop.

A request's media parts load concurrently, so several stages may be under way at once. The log
shows the leading one, and `tokenize` while there is none.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from engine._api.timing import Stage, leading_stage
from engine._scheduler.stage_log import StageLog


class StageTimer:
    """Counts the parts of one request that are in each stage, and keeps its log."""

    def __init__(self) -> None:
        self.log = StageLog.starting("tokenize")
        self._num_parts = Counter[Stage]()

    def count(self, stage: Stage, change: int) -> None:
        """Count a part into the stage with a change of 1, or out of it with -1."""
        self._num_parts[stage] += change
        self.log.enter(leading_stage(self._num_parts, default="tokenize"))


current_timer: ContextVar[StageTimer | None] = ContextVar("foveal_timer", default=None)


@contextmanager
def in_stage(stage: Stage) -> Iterator[None]:
    """Charge the block's time to this stage of the request that is being prepared, if any."""
    timer = current_timer.get()
    if timer is None:
        yield
        return
    timer.count(stage, +1)
    try:
        yield
    finally:
        timer.count(stage, -1)

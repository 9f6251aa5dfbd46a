"""Shares the device's time between streams, prompts and towers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_BESIDE_STREAMS = 0.04  # seconds of prompt in a step that streams are waiting for
_ALONE = 0.1  # and in any other, which is how long an abort or a new request may wait
_LEAST_TOKENS = 16  # fewer would spend the step on reading weights
# A tower runs this many times as long as the step that interrupted it. With less, a short reply
# would end before the next image is ready, and replies would never share a step.
_TOWER_SHARE = 6
_GAP = 0.15  # but a step is due this many seconds after the last began, unless steps are slow


class Pace:
    """Measures steps, so that the same rules suit any model on any machine."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, least_alone: int = 0) -> None:
        self._clock, self._least_alone = clock, max(least_alone, _LEAST_TOKENS)
        self._tokens_per_second = 0.0
        self._due = 0.0

    def prefill_limit(self, has_streams: bool) -> int:
        if has_streams:
            return max(_LEAST_TOKENS, int(_BESIDE_STREAMS * self._tokens_per_second))
        return max(self._least_alone, int(_ALONE * self._tokens_per_second))

    def step_is_due(self) -> bool:
        """Whether a tower has had its turn. It gets at least half of the time."""
        return self._clock() >= self._due

    @contextmanager
    def step(self, tokens: int) -> Iterator[None]:
        start = self._clock()
        yield
        end = self._clock()
        took = max(end - start, 1e-6)
        self._due = end + max(took, min(_TOWER_SHARE * took, _GAP - took))
        if tokens >= _LEAST_TOKENS:
            rate = tokens / took
            self._tokens_per_second = (rate + (self._tokens_per_second or rate)) / 2

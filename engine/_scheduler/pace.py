"""Shares a CPU's time between decodes, prefills and the encoder, on the scheduler thread."""

import time
from collections.abc import Callable

_PREFILL_SECONDS_BESIDE_DECODES = 0.04  # A step's prefill holds up its decodes for this long.
_PREFILL_SECONDS_ALONE = 0.1  # Without decodes, it holds up an abort or a new request this long.
_MIN_PREFILL_TOKENS = 16  # A smaller chunk would spend its step on reading the weights.
# After a step, the encoder runs for this many times as long. With less, a short reply would end
# before the next image is ready, and replies would never share a step.
_ENCODER_SHARE = 6
# But a step is due this many seconds after the last began, unless steps are slow.
_MAX_STEP_INTERVAL = 0.15


class Pace:
    """Measures steps, so that the same rules suit any model on any machine."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._tokens_per_second = 0.0
        self._next_step_at = 0.0

    def prefill_limit(self, has_decodes: bool) -> int:
        """Return the most prefill tokens that the next step may have."""
        if has_decodes:
            num_tokens = int(_PREFILL_SECONDS_BESIDE_DECODES * self._tokens_per_second)
            return max(_MIN_PREFILL_TOKENS, num_tokens)
        num_tokens = int(_PREFILL_SECONDS_ALONE * self._tokens_per_second)
        return max(_MIN_PREFILL_TOKENS, num_tokens)

    def step_is_due(self) -> bool:
        """Return whether the encoder has had its turn. It gets at least half of the time."""
        return self.clock() >= self._next_step_at

    def record_step(self, num_tokens: int, started_at: float) -> None:
        """Record a step that has just ended."""
        end = self.clock()
        step_seconds = max(end - started_at, 1e-6)
        encoder_seconds = min(_ENCODER_SHARE * step_seconds, _MAX_STEP_INTERVAL - step_seconds)
        self._next_step_at = end + max(step_seconds, encoder_seconds)
        if num_tokens >= _MIN_PREFILL_TOKENS:
            rate = num_tokens / step_seconds
            earlier_rate = self._tokens_per_second or rate
            self._tokens_per_second = (rate + earlier_rate) / 2

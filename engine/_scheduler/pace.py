"""Shares a CPU's time between decodes, prefills and the encoder, on the scheduler thread.

Beside decodes, times are counted in decode steps, which are a stream's usual gaps. Say that such a
step takes 10 ms. The encoder then runs for 50 ms between two steps, and a step with a prefill takes
30 ms. If both have work, the prefill shrinks, so that the gap is still about 60 ms.
"""

import time
from collections.abc import Callable

# These three are counted in decode steps. With a smaller share for the encoder, a short reply would
# end before the next image is ready, and replies would never share a step.
_ENCODER_SHARE = 5
_PREFILL_SHARE = 3
_MAX_GAP = 6
# The encoder's turn ends this many seconds after the last step began, unless steps are slow.
_MAX_STEP_INTERVAL = 0.15
# Steps are slow while media workers hold cores, and every share would grow with them. So the
# estimate of a decode step grows by at most this factor in a step.
_MAX_GROWTH = 1.02
_MIN_PREFILL_TOKENS = 16  # A smaller chunk would spend its step on reading the weights.

# Without decodes, a prefill holds up only an abort or a new request, and does so for this long.
_PREFILL_SECONDS_ALONE = 0.1
# A large model reads its weights for most of that time. So its chunk grows towards this many
# tokens, as far as the longer time allows.
_EFFICIENT_PREFILL_TOKENS = 256
_MAX_PREFILL_SECONDS_ALONE = 0.5
_MIN_PREFILL_TOKENS_ALONE = 48


class Pace:
    """Measures steps, so that the same rules suit any model on any machine."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._tokens_per_second = 0.0  # This is measured on steps of many tokens.
        self._decode_seconds = 0.0  # This is measured on steps with no prefill.
        self._last_step_seconds = 0.0
        self._last_step_end = 0.0

    def prefill_limit(self, num_decodes: int) -> int:
        """Return the most prefill tokens that the next step may have."""
        rate = self._tokens_per_second
        if not num_decodes:
            efficient = min(_EFFICIENT_PREFILL_TOKENS, _MAX_PREFILL_SECONDS_ALONE * rate)
            return int(max(_MIN_PREFILL_TOKENS_ALONE, efficient, _PREFILL_SECONDS_ALONE * rate))
        usual_gap = self._usual_gap(num_decodes)
        seconds_left = _MAX_GAP * usual_gap - self._seconds_since_step()
        seconds = min(_PREFILL_SHARE * usual_gap, seconds_left)
        return max(_MIN_PREFILL_TOKENS, int(seconds * rate) - num_decodes)

    def step_is_due(self, num_decodes: int) -> bool:
        """Return whether the encoder has had its turn.

        Where steps are slow, that is as long as the last one, so it gets half of the time.
        """
        step_seconds = self._usual_gap(num_decodes) if num_decodes else self._last_step_seconds
        enough_seconds = max(self._last_step_seconds, _MAX_STEP_INTERVAL - step_seconds)
        return self._seconds_since_step() >= min(_ENCODER_SHARE * step_seconds, enough_seconds)

    def record_step(self, num_tokens: int, has_prefill: bool, started_at: float) -> None:
        """Record a step that has just ended."""
        self._last_step_end = self.clock()
        seconds = max(self._last_step_end - started_at, 1e-6)
        self._last_step_seconds = seconds
        if has_prefill and num_tokens >= _MIN_PREFILL_TOKENS:
            rate = num_tokens / seconds
            earlier_rate = self._tokens_per_second or rate
            self._tokens_per_second = (rate + earlier_rate) / 2
        if not has_prefill:
            earlier_seconds = self._decode_seconds or seconds
            self._decode_seconds = min(seconds, earlier_seconds * _MAX_GROWTH)

    def _usual_gap(self, num_decodes: int) -> float:
        """Estimate a step of these decodes alone. Under load, none may have run for a while."""
        arithmetic = num_decodes / self._tokens_per_second if self._tokens_per_second else 0
        return max(self._decode_seconds, arithmetic)

    def _seconds_since_step(self) -> float:
        return self.clock() - self._last_step_end

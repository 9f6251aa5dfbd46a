"""Rate-limits warnings about faults that clients can cause at will. It runs on the event loop."""

import logging
import math
import time

_INTERVAL_SECONDS = 10

log = logging.getLogger("foveal")


class ThrottledWarning:
    """Logs at most one line in ten seconds, and counts those that it leaves out."""

    def __init__(self) -> None:
        self._quiet_until = -math.inf
        self._num_skipped = 0

    def log(self, message: str) -> None:
        """Log the message as a warning, unless another was logged too recently."""
        now = time.monotonic()
        if now < self._quiet_until:
            self._num_skipped += 1
            return
        if self._num_skipped:
            message += f" ({self._num_skipped:,} more since the last such line)"
        log.warning("%s", message)
        self._quiet_until = now + _INTERVAL_SECONDS
        self._num_skipped = 0

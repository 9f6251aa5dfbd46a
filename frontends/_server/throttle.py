"""A log line for a fault that clients can cause any number of times."""

import logging
import math
import time

_SECONDS = 10

log = logging.getLogger("foveal")


class ThrottledWarning:
    """Logs at most one line in ten seconds, and counts those that it leaves out."""

    def __init__(self) -> None:
        self._quiet_until = -math.inf
        self._num_skipped = 0

    def log(self, message: str) -> None:
        now = time.monotonic()
        if now < self._quiet_until:
            self._num_skipped += 1
            return
        if self._num_skipped:
            message += f" ({self._num_skipped:,} more since the last such line)"
        log.warning("%s", message)
        self._quiet_until = now + _SECONDS
        self._num_skipped = 0

"""The rules on which failed downloads are retried, and when. They run on the event loop."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus

from media._errors import MediaError

# These are the longest waits before each retry in seconds, unless the host asks for more.
BACKOFF = (0.25, 0.5, 1.0)


class TransientError(MediaError):
    """The download failed in a way that may pass. The host asked to wait `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after

    def delay(self, retry: int) -> float:
        """Return the seconds to wait. They vary, so that a burst does not come back at once."""
        return max(self.retry_after, BACKOFF[retry] * random.uniform(0.5, 1))


class PeakCharge:
    """A charge for the longest body of any attempt, as a failed attempt's bytes are dropped."""

    def __init__(self, charge: Callable[[int], None]) -> None:
        self._charge = charge
        self._charged = 0

    def cover(self, size: int) -> None:
        """Charge whatever part of a body of `size` bytes has not been charged yet."""
        if size > self._charged:
            self._charge(size - self._charged)
            self._charged = size


def is_transient(status: int) -> bool:
    """Return whether a reply with this HTTP status may be different the next time."""
    busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return busy or 500 <= status < 600


def retry_after(header: str) -> float:
    """Return the seconds that a Retry-After header asks for, or 0 if it cannot be read."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(header)
        if date is None:
            return float(int(header))
        return mktime_tz(date) - time.time()
    return 0

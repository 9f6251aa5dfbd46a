"""Interrupts Python code that has no checks of its own, such as a chat template.

It runs in a text worker, and affects only the calling thread.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from media import check_cancelled

_EVENTS_PER_CHECK = 1024


class TimeLimitExceeded(Exception):
    """A block has used more processor time than `time_limit` allowed it."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeLimitExceeded` in the block once it has used that much processor time.

    A cancelled job stops too. The check is a profiling hook, which runs at each function call and
    return, so the block is much slower.
    """
    deadline = time.thread_time() + seconds
    event_numbers = count()

    def on_profile_event(*event: object) -> None:
        if next(event_numbers) % _EVENTS_PER_CHECK == 0:
            check_cancelled()
            if time.thread_time() > deadline:
                raise TimeLimitExceeded

    previous_hook = sys.getprofile()
    sys.setprofile(on_profile_event)
    try:
        yield
    finally:
        sys.setprofile(previous_hook)

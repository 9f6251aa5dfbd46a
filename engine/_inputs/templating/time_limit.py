"""Interrupts Python code that has no checks of its own, such as a chat template, in a worker."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from media import check_cancelled

_CALLS_A_CHECK = 1024


class OutOfTime(Exception):
    pass


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in the block once it has used that much processor time.

    A cancelled job stops too. The hook runs at each function call, so the block is much slower.
    """
    deadline = time.thread_time() + seconds
    calls = count()

    def check(*event: object) -> None:
        if next(calls) % _CALLS_A_CHECK == 0:
            check_cancelled()
            if time.thread_time() > deadline:
                raise OutOfTime

    earlier = sys.getprofile()
    sys.setprofile(check)
    try:
        yield
    finally:
        sys.setprofile(earlier)

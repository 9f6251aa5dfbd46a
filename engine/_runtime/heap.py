"""Gives freed memory back to the system."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    """glibc keeps what loading and large pictures have freed, which can be hundreds of MiB."""
    with suppress(AttributeError, OSError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)

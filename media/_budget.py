"""A limit on the bytes of media that waiting requests hold. It runs on the event loop."""

from collections import deque
from collections.abc import Callable

import anyio

from media._errors import MediaError


class Reservation:
    """A number of bytes taken from a `ByteBudget`. Only the budget's event loop may use it."""

    def __init__(self, size: int, give_back: Callable[[int], None]) -> None:
        self._size = size
        self._give_back = give_back

    def shrink(self, n: int) -> None:
        """Keep at most `n` bytes, and give the rest back to the budget."""
        surplus = self._size - max(n, 0)
        if surplus > 0:
            self._size -= surplus
            self._give_back(surplus)

    def release(self) -> None:
        """Give all the bytes back to the budget. Calling it again does nothing."""
        self.shrink(0)


class ByteBudget:
    """A budget that grants up to `capacity` bytes in arrival order, on one event loop."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self._waiting: deque[tuple[int, anyio.Event]] = deque()

    @property
    def used(self) -> int:
        """Return the number of bytes that are reserved now."""
        return self._used

    async def reserve(self, n: int) -> Reservation:
        """Wait until `n` bytes are free and take them. Raise MediaError if they never can be."""
        if n < 0:
            raise ValueError("cannot reserve a negative number of bytes")
        if n > self._capacity:
            raise MediaError(
                f"the media needs {n:,} bytes of memory, over the limit of {self._capacity:,}"
            )
        if n == 0:
            return Reservation(0, self._give_back)
        granted = anyio.Event()
        self._waiting.append((n, granted))
        self._grant()
        try:
            if not granted.is_set():
                await granted.wait()
        except BaseException:
            if granted.is_set():  # The bytes were granted just before the cancellation.
                self._used -= n
            else:
                self._waiting.remove((n, granted))
            self._grant()
            raise
        return Reservation(n, self._give_back)

    def _give_back(self, n: int) -> None:
        self._used -= n
        self._grant()

    def _grant(self) -> None:
        """Wake the waiters at the front of the queue for as long as their bytes fit."""
        while self._waiting:
            num_bytes, granted = self._waiting[0]
            if self._used + num_bytes > self._capacity:
                return
            self._waiting.popleft()
            # The bytes count from now, so a newcomer cannot take them before the waiter wakes.
            self._used += num_bytes
            granted.set()

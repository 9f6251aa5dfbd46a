"""A bound on the bytes that waiting requests hold."""

from collections import deque
from collections.abc import Callable

import anyio

from media._errors import MediaError


class Reservation:
    """Bytes taken from a `ByteBudget`. Only the budget's event loop may use it."""

    def __init__(self, size: int, give_back: Callable[[int], None]) -> None:
        self._size = size
        self._give_back = give_back

    def shrink(self, n: int) -> None:
        """Keep at most `n` bytes and return the rest."""
        surplus = self._size - max(n, 0)
        if surplus > 0:
            self._size -= surplus
            self._give_back(surplus)

    def release(self) -> None:
        """Return everything. Calling it again does nothing."""
        self.shrink(0)


class ByteBudget:
    """Hands out up to `capacity` bytes in arrival order. It belongs to one event loop."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self._waiting: deque[tuple[int, anyio.Event]] = deque()

    @property
    def used(self) -> int:
        """Bytes reserved now."""
        return self._used

    async def reserve(self, n: int) -> Reservation:
        """Wait until `n` bytes are free and take them. Raises MediaError if they can never be."""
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
            if granted.is_set():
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
        # Bytes are counted here, not when the waiter wakes, so a newcomer cannot take them first.
        while self._waiting and self._used + self._waiting[0][0] <= self._capacity:
            n, granted = self._waiting.popleft()
            self._used += n
            granted.set()

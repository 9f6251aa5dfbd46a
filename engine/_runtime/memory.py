"""The one budget for the memory that requests hold on their way in. It runs on the event loop.

A request holds *input* first: its body and its files. Input cannot wait for memory, as its size is
unknown until all of it is here, and a client can keep it for long by stalling. Then the request
waits for memory to *work* in: scratch and tensors. Work ends whatever the client does.

No wait lasts for ever, because input always leaves enough for the largest work that waits.
Work that input already shuts out waits only if it is small enough for the spare part, below.

The budget has a *main* part, and a small *spare* part for each kind. For example, a budget of 1,600
bytes has a main part of 1,400 and two spare parts of 100. Say that work holds 300 and input 100:

- Work of 1,200 waits, until the 300 are released.
- Meanwhile, more input of 101 is refused, as 100 + 101 + 1,200 would never fit the main part.
- Work of 50 waits behind the 1,200, as the main part is granted in order of arrival.
- Work of 20 starts at once in the spare part, as it needs at most a quarter of what is free there.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar

import anyio

from engine._api.errors import InvalidRequestError, OverloadedError, TooLargeError
from engine._runtime.stage_timer import in_stage

Kind = Literal["input", "work"]
T = TypeVar("T")

_RETRY_SECONDS = 0.1
_FULL = "other requests hold the memory that this one needs (media_memory_bytes)"
# This is the input that the calling request took last. Each hold links to the one before it.
_current_input: ContextVar["Hold | None"] = ContextVar("foveal_hold", default=None)


class Hold:
    """Some bytes of one kind that a request holds."""

    def __init__(self, budget: "MemoryBudget", kind: Kind) -> None:
        self._budget = budget
        self.kind = kind
        self.earlier_input = _current_input.get()  # The same request took it before this hold.
        self.size = 0
        self.in_spare = False
        self._target_size = 0  # It is below `size` while a pin delays the shrinking.
        self._num_pins = 0

    def resize(self, size: int) -> None:
        """Shrink or grow the hold. Only input can grow, and it does so at once or raises."""
        if size > self.size and self.kind == "input":
            self._budget.grow(self, size)
        self._target_size = max(size, 0)
        if not self._num_pins and self._target_size < self.size:
            self._budget.shrink(self, self._target_size)

    def add(self, size: int) -> None:
        """Hold `size` more bytes of input, or raise."""
        self.resize(self.size + size)

    def release(self) -> None:
        """Give all the bytes back. Calling it again does nothing."""
        self.resize(0)

    def pin(self) -> Callable[[], None]:
        """Delay any shrinking until the result is called, as a worker may outlast its request."""
        if not self._num_pins:
            self._target_size = self.size
        self._num_pins += 1

        def unpin() -> None:
            self._num_pins -= 1
            self.resize(self._target_size)

        return unpin


class MemoryBudget:
    """Grants `capacity` bytes. An eighth is spare, for small requests when the rest is full."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.on_change: Callable[[int], None] = lambda change: None
        self._spare_capacity = capacity // 16  # Each kind has this much.
        self._main_capacity = capacity - 2 * self._spare_capacity
        self._main_used = {"input": 0, "work": 0}
        self._spare_used = {"input": 0, "work": 0}
        self._waiting: dict[Hold, tuple[int, anyio.Event]] = {}  # They are in order of arrival.

    @property
    def used(self) -> int:
        """Return the bytes that all requests hold now."""
        return sum(self._main_used.values()) + sum(self._spare_used.values())

    def max_reservable(self) -> int:
        """Return the most that the calling request could still get, if it were alone."""
        return self._main_capacity - _total_input(_current_input.get())

    @contextmanager
    def hold_input(self) -> Iterator[Hold]:
        """Yield an empty hold of input. Holds taken inside the block belong to the same request."""
        hold = Hold(self, "input")
        token = _current_input.set(hold)
        try:
            yield hold
        finally:
            hold.release()
            _current_input.reset(token)

    async def retry_while_full(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat an attempt that is refused for want of memory, unless the request holds input.

        So a program's own request waits, as it has no body that others could be waiting for.
        """
        while True:
            try:
                return await attempt()
            except OverloadedError:
                if _total_input(_current_input.get()):
                    raise
            with in_stage("queue"):
                await anyio.sleep(_RETRY_SECONDS)

    async def reserve_work(self, size: int) -> Hold:
        """Wait for `size` bytes of work. Raise if that could last as long as some client likes."""
        hold = Hold(self, "work")
        request_total = size + _total_input(hold.earlier_input)
        if request_total > self._main_capacity:
            raise InvalidRequestError(self._too_large_message(request_total), "messages")
        if not size:
            return hold
        waits_for_input = size + self._main_used["input"] > self._main_capacity
        could_use_spare = 4 * size <= self._spare_capacity
        if waits_for_input and not could_use_spare:
            raise OverloadedError(_FULL)

        granted = anyio.Event()
        self._waiting[hold] = (size, granted)
        self._grant()
        try:
            if not granted.is_set():
                await granted.wait()
        except BaseException:  # It was cancelled, perhaps just after the bytes were granted.
            self._waiting.pop(hold, None)
            self.shrink(hold, 0)
            raise
        return hold

    def grow(self, hold: Hold, size: int) -> None:
        """Grow a hold of input to `size` at once, or raise."""
        request_total = size + _total_input(hold.earlier_input)
        if request_total > self._main_capacity:
            raise TooLargeError(self._too_large_message(request_total))
        largest_waiting = max((wanted for wanted, _ in self._waiting.values()), default=0)
        kept_for_work = max(largest_waiting, self._main_used["work"])
        if self._fits_main(hold, size, kept_for_work):
            self._set_size(hold, size, in_spare=False)
        elif self._fits_spare(hold, size):
            self._set_size(hold, size, in_spare=True)
        else:
            raise OverloadedError(_FULL)

    def shrink(self, hold: Hold, size: int) -> None:
        """Shrink a hold to `size`, and start the work that then fits."""
        self._set_size(hold, size, hold.in_spare)
        self._grant()

    def _grant(self) -> None:
        """Grant the main part in order of arrival, and the spare part to any waiter that fits."""
        main_is_blocked = False
        for hold, (size, granted) in list(self._waiting.items()):
            if not main_is_blocked and not self._fits_main(hold, size, self._main_used["input"]):
                main_is_blocked = True
            if main_is_blocked and not self._fits_spare(hold, size):
                continue
            # The bytes count from now, so a newcomer cannot take them before the waiter wakes.
            self._set_size(hold, size, in_spare=main_is_blocked)
            del self._waiting[hold]
            granted.set()

    def _fits_main(self, hold: Hold, size: int, other_kind_bytes: int) -> bool:
        """Return whether the hold may have `size` bytes of the main part.

        Each kind leaves half of the budget to the other, unless a request has it nearly to itself.
        """
        other_holds = self._main_used[hold.kind]
        if not hold.in_spare:
            other_holds -= hold.size
        other_requests = other_holds
        if hold.kind == "input":
            other_requests -= _total_input(hold.earlier_input)
        leaves_half = other_holds + size <= self.capacity // 2
        is_nearly_alone = other_requests <= self.capacity // 16
        fits = other_holds + size + other_kind_bytes <= self._main_capacity
        return fits and (leaves_half or is_nearly_alone)

    def _fits_spare(self, hold: Hold, size: int) -> bool:
        """Allow a quarter of what is free, so that whatever stalls there, a smaller hold fits."""
        other_holds = self._spare_used[hold.kind]
        if hold.in_spare:
            other_holds -= hold.size
        return 4 * size <= self._spare_capacity - other_holds

    def _set_size(self, hold: Hold, size: int, in_spare: bool) -> None:
        old_part = self._spare_used if hold.in_spare else self._main_used
        new_part = self._spare_used if in_spare else self._main_used
        change = size - hold.size
        old_part[hold.kind] -= hold.size
        new_part[hold.kind] += size
        hold.size = size
        hold.in_spare = in_spare
        self.on_change(change)

    def _too_large_message(self, size: int) -> str:
        return (
            f"the request needs {size:,} bytes of memory, and one request may have "
            f"{self._main_capacity:,} (seven eighths of media_memory_bytes)"
        )


def _total_input(hold: Hold | None) -> int:
    """Return the bytes of this input, and of all that its request took before it."""
    total = 0
    while hold is not None:
        total += hold.size
        hold = hold.earlier_input
    return total

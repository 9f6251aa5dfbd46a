"""The one budget for the memory that requests hold on their way in. Owned by the event loop.

A request holds *input* first: its body and its files. Input cannot wait for room, as its size is
unknown until all of it is here, and a client can keep it for long by stalling. Then the request
waits for room to *work* in: scratch and tensors. Work ends whatever the client does.

No wait lasts for ever, because input always leaves room for the largest work that waits.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar

import anyio

from engine._api.errors import InvalidRequestError, OverloadedError, TooLargeError

Kind = Literal["input", "work"]
T = TypeVar("T")

_RETRY_SECONDS = 0.1
_FULL = "other requests hold the memory that this one needs (media_memory_bytes)"
_enclosing: ContextVar["Hold | None"] = ContextVar("foveal_hold", default=None)


class Hold:
    """Bytes of one kind. `outer` is the input that the same request took earlier."""

    def __init__(self, budget: "MemoryBudget", kind: Kind) -> None:
        self._budget = budget
        self.kind = kind
        self.outer = _enclosing.get()
        self.size = 0
        self.in_spare = False
        self._wanted = self._pins = 0

    @property
    def earlier(self) -> int:
        return self.outer.size + self.outer.earlier if self.outer else 0

    def resize(self, size: int) -> None:
        """Only input can grow, and it does so at once or raises."""
        if size > self.size and self.kind == "input":
            self._budget.grow(self, size)
        self._wanted = max(size, 0)
        if not self._pins and self._wanted < self.size:
            self._budget.shrink(self, self._wanted)

    def add(self, size: int) -> None:
        self.resize(self.size + size)

    def release(self) -> None:
        self.resize(0)

    def pin(self) -> Callable[[], None]:
        """Nothing is given back until the result is called: a thread may outlast its request."""
        if not self._pins:
            self._wanted = self.size
        self._pins += 1

        def unpin() -> None:
            self._pins -= 1
            self.resize(self._wanted)

        return unpin


class MemoryBudget:
    """An eighth is spare: small requests use it when the main part has no room for them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.on_change: Callable[[int], None] = lambda change: None
        self._spare_each = capacity // 16
        self._main_size = capacity - 2 * self._spare_each
        self._main = {"input": 0, "work": 0}
        self._spare = {"input": 0, "work": 0}
        self._waiting: dict[Hold, tuple[int, anyio.Event]] = {}

    @property
    def used(self) -> int:
        return sum(self._main.values()) + sum(self._spare.values())

    @property
    def room(self) -> int:
        """The most that the calling request could still get, if it were alone."""
        return self._main_size - Hold(self, "work").earlier

    @property
    def has_input(self) -> bool:
        """Whether the calling request holds any."""
        return Hold(self, "input").earlier > 0

    @contextmanager
    def input(self) -> Iterator[Hold]:
        """Holds that are taken inside the block belong to the same request."""
        hold = Hold(self, "input")
        token = _enclosing.set(hold)
        try:
            yield hold
        finally:
            hold.release()
            _enclosing.reset(token)

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat an attempt that is refused for want of memory, unless the request holds input.

        So a program's own request waits, as it has no body that others could be waiting for.
        """
        while True:
            try:
                return await attempt()
            except OverloadedError:
                if self.has_input:
                    raise
            await anyio.sleep(_RETRY_SECONDS)

    async def work(self, size: int) -> Hold:
        """Waits for its turn. Raises if that could last as long as some client likes."""
        hold = Hold(self, "work")
        if size > self.room:
            raise InvalidRequestError(self._never(size + hold.earlier), "messages")
        if not size:
            return hold
        if size + self._main["input"] > self._main_size and 4 * size > self._spare_each:
            raise OverloadedError(_FULL)
        granted = anyio.Event()
        self._waiting[hold] = size, granted
        self._grant()
        try:
            if not granted.is_set():
                await granted.wait()
        except BaseException:
            self._waiting.pop(hold, None)
            self.shrink(hold, 0)
            raise
        return hold

    def grow(self, hold: Hold, size: int) -> None:
        if size + hold.earlier > self._main_size:
            raise TooLargeError(self._never(size + hold.earlier))
        promised = max((wanted for wanted, _ in self._waiting.values()), default=0)
        if self._fits_main(hold, size, max(promised, self._main["work"])):
            self._set(hold, size, in_spare=False)
        elif self._fits_spare(hold, size):
            self._set(hold, size, in_spare=True)
        else:
            raise OverloadedError(_FULL)

    def shrink(self, hold: Hold, size: int) -> None:
        self._set(hold, size, hold.in_spare)
        self._grant()

    def _grant(self) -> None:
        # Bytes are counted here, not when the waiter wakes, so a newcomer cannot take them first.
        first = True
        for hold, (size, granted) in list(self._waiting.items()):
            first = first and self._fits_main(hold, size, self._main["input"])
            if first or self._fits_spare(hold, size):
                self._set(hold, size, in_spare=not first)
                del self._waiting[hold]
                granted.set()

    def _fits_main(self, hold: Hold, size: int, other_kind: int) -> bool:
        """Each kind leaves half to the other, unless a request has it nearly to itself."""
        rest = self._main[hold.kind] - (0 if hold.in_spare else hold.size)
        foreign = rest - (hold.earlier if hold.kind == "input" else 0)
        fair = rest + size <= self.capacity // 2 or foreign <= self.capacity // 16
        return fair and rest + size + other_kind <= self._main_size

    def _fits_spare(self, hold: Hold, size: int) -> bool:
        """A quarter of what is left, so whatever has stalled there, a smaller request fits."""
        rest = self._spare[hold.kind] - (hold.size if hold.in_spare else 0)
        return 4 * size <= self._spare_each - rest

    def _set(self, hold: Hold, size: int, in_spare: bool) -> None:
        change = size - hold.size
        (self._spare if hold.in_spare else self._main)[hold.kind] -= hold.size
        (self._spare if in_spare else self._main)[hold.kind] += size
        hold.size, hold.in_spare = size, in_spare
        self.on_change(change)

    def _never(self, size: int) -> str:
        return (
            f"the request needs {size:,} bytes of memory, and one request may have "
            f"{self._main_size:,} (seven eighths of media_memory_bytes)"
        )

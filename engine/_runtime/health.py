"""The one source of an engine's health: whether it takes requests now, and if not, why.

It is changed only on the event loop that entered the engine.
"""

import threading

import anyio
import anyio.lowlevel

from engine._api.errors import EngineDeadError, UnavailableError, summarise

_WRONG_LOOP = (
    "an engine works only on the event loop that entered it; from another thread, hand the call "
    "to that loop, as asyncio.run_coroutine_threadsafe or anyio.from_thread does"
)


class EngineHealth:
    """An engine's stage in life, and the loop that it belongs to. No flag ever turns back."""

    def __init__(self) -> None:
        self.entered = False
        self.loaded = False
        self.shutdown_started = False
        self.fatal_error: BaseException | None = None
        self._died: anyio.Event | None = None  # An engine may be built where no loop runs.
        self._loop: object = None
        self._loop_thread: int | None = None

    @property
    def is_serving(self) -> bool:
        """Return whether a request would be taken now."""
        return self.loaded and not self.shutdown_started and self.fatal_error is None

    def enter_loop(self) -> None:
        """Tie the engine to the running event loop."""
        self.entered = True
        self._loop = anyio.lowlevel.current_token().native_token
        self._loop_thread = threading.get_ident()

    def leave_loop(self) -> None:
        """Untie the engine, so that a call from any loop is told that it has shut down."""
        self._loop = None
        self._loop_thread = None

    def check_loop(self) -> None:
        """Raise if the calling task runs on another event loop than the engine's."""
        if self._loop is not None and self._loop is not anyio.lowlevel.current_token().native_token:
            raise RuntimeError(_WRONG_LOOP)

    def check_thread(self) -> None:
        """Raise on any thread but the loop's. Unlike `check_loop`, this works outside a task."""
        if self._loop_thread not in (None, threading.get_ident()):
            raise RuntimeError(_WRONG_LOOP)

    def check_serving(self) -> None:
        """Raise unless a request from the calling task may be admitted now."""
        self.check_loop()
        if not self.is_serving:
            raise self.refusal()

    def refusal(self) -> UnavailableError:
        """Return a new error that says why the engine takes no requests."""
        if self.fatal_error is not None:
            error = EngineDeadError(summarise(self.fatal_error))
            error.__cause__ = self.fatal_error
            return error
        if self.shutdown_started:
            return UnavailableError("the engine is shutting down")
        if self.entered:
            return UnavailableError("the model is loading")
        return UnavailableError("the engine is not entered")

    def set_fatal_error(self, error: BaseException) -> None:
        """Mark the engine as dead, and wake whoever waits for that."""
        self.fatal_error = error
        if self._died is not None:
            self._died.set()

    async def wait_until_dead(self) -> None:
        """Wait until there has been a fatal error."""
        if self.fatal_error is not None:
            return
        if self._died is None:
            self._died = anyio.Event()
        await self._died.wait()

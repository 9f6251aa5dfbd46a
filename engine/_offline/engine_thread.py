"""Keeps an engine entered on an asyncio loop of its own, for callers that block.

Any thread but the loop's may use it. The loop's thread is a daemon, so it never delays an exit.
"""

import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import ExitStack

import anyio
from anyio.abc import TaskStatus
from anyio.from_thread import start_blocking_portal

from engine._api.errors import EngineDeadError, UnavailableError, summarise
from engine._offline.admission import Admission
from engine._runtime.engine import Engine
from media import loop_caller


class EngineThread:
    """Loads the engine's model when it is made, and leaves the engine when it is closed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._process_id = os.getpid()
        self._closing = threading.RLock()  # A signal handler may close it during a call.
        self._closed = False
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal(name="foveal-loop"))
            # This cancels every task: the calls under way, and the one that holds the engine.
            stack.callback(self._portal.call, self._portal.stop, True)
            self._call_soon = self._portal.call(loop_caller)
            # It is made on the loop, as its semaphore would belong to any that the caller runs.
            self.admission = self._portal.call(Admission, engine)
            self._holder, _ = self._portal.start_task(self._hold_engine)
            self._stack = stack.pop_all()

    def start_task(self, function: Callable[[], Awaitable[None]]) -> Future[None]:
        """Start the function on the loop, or raise if the engine takes no more requests."""
        if os.getpid() != self._process_id:
            raise RuntimeError("an LLM does not survive a fork; make one in each process")
        with self._closing:
            if self._closed:
                raise closed_error()
            fatal_error = self._engine.fatal_error
            if fatal_error is not None:
                raise EngineDeadError(summarise(fatal_error)) from fatal_error
            return self._portal.start_task_soon(function)

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Have the loop run the callback, without waiting for that. Calls keep their order."""
        self._call_soon(callback)

    def close(self) -> None:
        """Stop every call, leave the engine, and wait for its threads to end."""
        if os.getpid() != self._process_id:  # A forked child has none of the threads.
            return
        with self._closing:
            if self._closed:
                return
            self._closed = True
            self._stack.close()
        if not self._holder.cancelled():
            self._holder.result()  # This raises if leaving the engine has failed.

    def close_from_finalizer(self) -> None:
        """Close it for the garbage collector, which may run on a thread that `close` waits for."""
        if threading.current_thread() is threading.main_thread():
            self.close()
        else:
            threading.Thread(target=self.close, name="foveal-close", daemon=False).start()

    async def _hold_engine(self, task_status: TaskStatus[None]) -> None:
        async with self._engine:
            task_status.started()
            await anyio.sleep_forever()


def closed_error() -> UnavailableError:
    """Return the error of a call that comes after `close`, or that `close` has stopped."""
    return UnavailableError("the LLM is closed")

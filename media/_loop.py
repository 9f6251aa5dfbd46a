"""A way for other threads to wake the event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio.lowlevel


def loop_caller() -> Callable[[Callable[[], None]], None]:
    """Return a function that schedules a callback on the running asyncio or trio loop.

    Any thread may call it. It never blocks, and does nothing once the loop has closed.
    """
    # anyio's from_thread calls wait for the callback to run, which is slow on a busy loop.
    loop: Any = anyio.lowlevel.current_token().native_token
    is_asyncio = isinstance(loop, asyncio.AbstractEventLoop)
    schedule = loop.call_soon_threadsafe if is_asyncio else loop.run_sync_soon

    def call_soon(callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # Both libraries raise this when the loop is closed.
            schedule(callback)

    return call_soon

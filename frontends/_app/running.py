"""Runs hypercorn on this process's asyncio loop, and drains the server on a signal."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

import anyio
import hypercorn.asyncio
from hypercorn.config import Config
from starlette.types import ASGIApp

log = logging.getLogger("foveal")


async def run_server(
    app: ASGIApp,
    config: Config,
    stopped: anyio.Event,
    drain: Callable[[], Awaitable[None]],
    exit_code: Callable[[], int] | None,
) -> None:
    """Serve until `stopped` is set, or a signal has come and `drain` has returned.

    A second signal exits at once with `exit_code()`, or is ignored if that is None.
    """
    asyncio.get_running_loop().set_exception_handler(_log_unless_cancelled)

    async def drain_and_stop() -> None:
        # The drain comes before hypercorn stops. hypercorn closes its listeners first, so health
        # checks would fail instead of saying why.
        await drain()
        stopped.set()

    async def watch_signals(signals: AsyncIterator[signal.Signals]) -> None:
        await anext(signals)
        tasks.start_soon(drain_and_stop)
        if exit_code is None:
            return
        log.info("Finishing running requests; signal again to stop at once")
        await anext(signals)
        # An orderly end would wait for stalled clients, a download or a hung device.
        log.info("Stopping at once")
        os._exit(exit_code())

    async def run_hypercorn() -> None:
        await hypercorn.asyncio.serve(
            cast(Any, app), config, shutdown_trigger=stopped.wait, mode="asgi"
        )
        tasks.cancel_scope.cancel()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_signals, signals)
            # hypercorn needs a task of its own. On Python 3.11 it leaves its task marked as
            # cancelled, and anyio would take the end of this group for a cancellation from outside.
            tasks.start_soon(run_hypercorn)


def _log_unless_cancelled(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Keep asyncio from logging each open connection that hypercorn cancels at shutdown."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)

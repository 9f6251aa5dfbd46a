"""Runs hypercorn in this process, set up to drain on a signal and to stop on a fatal error."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator
from typing import Any, cast

import anyio
import hypercorn.asyncio
from hypercorn.config import Config

from engine import Engine
from frontends._app import grpc_server
from frontends._app.lifespan import log_to_stderr
from frontends._server.listener import listen
from frontends.asgi import create_app

log = logging.getLogger("foveal")


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # At shutdown hypercorn cancels connections that are still open, and asyncio logs each.
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


async def serve(engine: Engine, host: str, port: int) -> None:
    log_to_stderr()
    asyncio.get_running_loop().set_exception_handler(_report)
    config = Config()
    # Before the model loads, so that a port in use is reported at once.
    config.bind = [f"fd://{listen(host, port).detach()}"]
    grpc_server.check(engine.settings)
    config.backlog = 4096  # at the default of 100, a burst of connects waits a second
    # Longer than OpenAI's client keeps an idle connection.
    config.keep_alive_timeout = 10
    config.keep_alive_max_requests = 2**62  # on HTTP/2 the limit would cut running streams off
    config.errorlog = log
    stopped = anyio.Event()

    async def drain() -> None:
        # hypercorn closes its listeners first, so health checks would fail instead of saying why.
        await engine.drain()
        stopped.set()

    async def watch(signals: AsyncIterator[signal.Signals]) -> None:
        await anext(signals)
        log.info("Finishing running requests; signal again to stop at once")
        tasks.start_soon(drain)
        await anext(signals)
        # An orderly end would wait for stalled clients, a download or a hung device.
        log.info("Stopping at once")
        os._exit(int(engine.engine_dead))

    async def run() -> None:
        app = cast(Any, create_app(engine, stopped.set))
        await hypercorn.asyncio.serve(app, config, shutdown_trigger=stopped.wait, mode="asgi")
        tasks.cancel_scope.cancel()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch, signals)
            # In a task of its own: on Python 3.11 hypercorn leaves its task marked as cancelled,
            # and anyio would then take the end of this group for a cancellation from outside.
            tasks.start_soon(run)

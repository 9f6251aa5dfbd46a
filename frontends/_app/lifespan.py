"""Runs the engine for as long as the server runs, and stops the server if the engine dies."""

import gc
import logging
import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from engine import Engine, Settings, StartupError
from frontends._app import grpc_server
from frontends._server.body import BodyReader
from frontends._server.connections import Connections
from frontends._server.metrics import Traffic
from frontends._triton.model import Model

_LAST_WORDS = 1.0  # seconds for pending requests and health probes to get the error

log = logging.getLogger("foveal")


def log_to_stderr(settings: Settings | None = None) -> None:
    """Unless the program has set up logging itself."""
    if settings and settings.log_level:
        log.setLevel(settings.log_level.upper())
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(log.level or logging.INFO)


def _tune_process() -> None:
    # The usual limit of 1,024 descriptors is less than the requests that are admitted.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    # The loop and the scheduler give up the GIL all the time, and each time may wait this long.
    sys.setswitchinterval(0.0005)
    # At the default, a busy server's live requests set off a full collection every few seconds.
    gc.set_threshold(10_000)
    # After each operation, torch's threads would spin for milliseconds on cores that others need.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")


class Lifespan:
    """Gives each request `state.engine`, `state.bodies`, `state.traffic` and `state.triton`."""

    def __init__(self, app: ASGIApp, engine: Engine | None, stop: Callable[[], None]) -> None:
        self._app = app
        self._engine = engine
        self._stop = stop
        self._state: dict[str, object] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scope["state"] = {**scope.get("state", {}), **self._state}
            await self._app(scope, receive, send)
            return
        await receive()
        log_to_stderr()
        try:
            engine = self._engine or Engine()
            grpc_server.check(engine.settings)
        except StartupError as error:
            log.critical("%s", error)
            self._stop()
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        log_to_stderr(engine.settings)
        _tune_process()
        triton, connections = Model(engine), Connections(engine.settings)
        bodies, traffic = BodyReader(engine), Traffic(engine)
        self._state = {"engine": engine, "bodies": bodies, "traffic": traffic, "triton": triton}
        scope.get("state", {})["connections"] = connections  # hypercorn hands it to each of them
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(connections.watch)
            try:
                async with grpc_server.serving(engine, triton, traffic):
                    # Start-up ends at once: hypercorn gives it less time than a download may take.
                    tasks.start_soon(self._run, engine)
                    await send({"type": "lifespan.startup.complete"})
                    await receive()
            except StartupError as error:  # the port was taken after the check
                log.critical("%s", error)
                self._stop()
                raise
            tasks.cancel_scope.cancel()
        await send({"type": "lifespan.shutdown.complete"})

    async def _run(self, engine: Engine) -> None:
        log.info("Loading %s", engine.settings.model)
        try:
            async with engine:
                # A full collection over torch's million objects would freeze every stream.
                gc.freeze()
                await engine.wait_until_dead()
                await self._ask_to_stop(engine)
                await anyio.sleep_forever()
        except Exception as error:
            log.critical("%s", error, exc_info=not isinstance(error, StartupError))
            await self._ask_to_stop(engine)

    async def _ask_to_stop(self, engine: Engine) -> None:
        await anyio.sleep(_LAST_WORDS)
        if not engine.shutdown_started:
            self._stop()

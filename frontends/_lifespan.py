"""Runs the engine for as long as the server runs, and stops the server if the engine dies."""

import gc
import logging
from collections.abc import Callable

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from engine import Engine, StartupError
from frontends._body import BodyReader

_LAST_WORDS = 1.0  # seconds for pending requests and health probes to get the error

log = logging.getLogger("foveal")


def log_to_stderr() -> None:
    """Unless the program has set up logging itself."""
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(log.level or logging.INFO)


class Lifespan:
    """Gives each request `state.engine` and `state.bodies`."""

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
        except StartupError as error:
            log.critical("%s", error)
            self._stop()
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        self._state = {"engine": engine, "bodies": BodyReader(engine.settings)}
        async with anyio.create_task_group() as tasks:
            # Start-up ends at once, as hypercorn gives it less time than a download may take.
            tasks.start_soon(self._run, engine)
            await send({"type": "lifespan.startup.complete"})
            await receive()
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

"""Runs the engine for as long as the server runs, and stops the server if the engine dies.

It handles ASGI's lifespan protocol, on the event loop.
"""

import gc
import logging
import resource
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from engine import Engine, Settings, StartupError
from frontends._app import grpc_server, torch_threads
from frontends._server.body import BodyReader
from frontends._server.connections import ConnectionLimiter
from frontends._server.logs import log_to_stderr
from frontends._server.metrics import ServerMetrics
from frontends._server.reports import Tracer
from frontends._server.tracing.startup import open_tracer
from frontends._storage.tenants import Storage, open_storages, sweep
from frontends._triton.model import TritonModel

# After a fatal error, pending requests and health probes have this long to receive it.
_STOP_DELAY_SECONDS = 1.0
_MAX_OPEN_FILES = 65536

StorageOpener = Callable[[Settings], AbstractContextManager[dict[str, Storage]]]

log = logging.getLogger("foveal")


def tune_process() -> None:
    """Adjust the process-wide limits and interpreter settings for a busy server."""
    # The usual limit of 1,024 descriptors is less than the requests that are admitted.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_soft = max(soft, min(hard, _MAX_OPEN_FILES))
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft, hard))
    # The loop and the scheduler give up the GIL all the time, and each time may wait this long.
    sys.setswitchinterval(0.0005)
    # At the default, a busy server's live requests set off a full collection every few seconds.
    gc.set_threshold(10_000)
    torch_threads.shorten_spin()


class Lifespan:
    """Wraps the HTTP app, and starts and stops the engine and the gRPC server with it.

    It gives each request `state.engine`, `state.settings`, `state.bodies`, `state.metrics`,
    `state.triton`, `state.storages` and `state.tracer`. Only a replica is given
    `replica_storages`, which opens the storage that it shares with its parent.
    """

    def __init__(
        self,
        app: ASGIApp,
        engine: Engine | None,
        stop: Callable[[], None],
        replica_storages: StorageOpener | None = None,
    ) -> None:
        self._has_parent = replica_storages is not None
        self._open_storages = replica_storages or open_storages
        self._app = app
        self._engine = engine
        self._stop = stop
        self._state: dict[str, object] = {}
        self._tracer: Tracer | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(scope, receive, send)
        else:
            scope["state"] = {**scope.get("state", {}), **self._state}
            await self._app(scope, receive, send)

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()  # The first message is lifespan.startup.
        log_to_stderr()
        stack = ExitStack()
        try:
            engine = self._engine or Engine()
            grpc_server.check(engine.settings)
            self._tracer = stack.enter_context(open_tracer(engine.settings))
            storages = stack.enter_context(self._open_storages(engine.settings))
        except StartupError as error:
            log.critical("%s", error)
            self._stop()
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        log_to_stderr(engine.settings)
        tune_process()
        with stack:
            await self._serve_until_shutdown(engine, storages, scope, receive, send)
        await send({"type": "lifespan.shutdown.complete"})

    async def _serve_until_shutdown(
        self,
        engine: Engine,
        storages: dict[str, Storage],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        triton_model = TritonModel(engine)
        metrics = ServerMetrics(engine)
        self._state = {
            "engine": engine,
            "settings": engine.settings,
            "bodies": BodyReader(engine),
            "metrics": metrics,
            "triton": triton_model,
            "storages": storages,
            "tracer": self._tracer,
            "has_parent": self._has_parent,
        }
        # A replica's parent has limited the clients, and needs connections of its own as well.
        max_connections = sys.maxsize if self._has_parent else engine.settings.max_connections
        connection_limiter = ConnectionLimiter(max_connections, engine.settings.client_timeout)
        if "state" in scope:
            # hypercorn hands the lifespan's state to each connection.
            scope["state"]["connection_limiter"] = connection_limiter

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(connection_limiter.watch_for_stalls)
            tasks.start_soon(sweep, storages)
            try:
                async with grpc_server.serving(engine, triton_model, metrics, self._tracer):
                    # Start-up ends at once: hypercorn gives it less time than a download may take.
                    tasks.start_soon(self._run_engine, engine)
                    await send({"type": "lifespan.startup.complete"})
                    await receive()  # The next message is lifespan.shutdown.
            except StartupError as error:  # The gRPC port was taken after the check.
                log.critical("%s", error)
                self._stop()
                raise
            tasks.cancel_scope.cancel()

    async def _run_engine(self, engine: Engine) -> None:
        """Load and run the engine until cancelled. Stop the server if the engine fails."""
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
        await anyio.sleep(_STOP_DELAY_SECONDS)
        if not engine.shutdown_started:
            self._stop()

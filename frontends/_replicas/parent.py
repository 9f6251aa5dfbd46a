"""Assembles and runs the parent of the replicas, on this process's asyncio loop."""

import gc
import logging
import signal
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from engine import Engine, Settings, StartupError
from frontends._app import grpc_server
from frontends._app.http_app import build_http_app
from frontends._app.lifespan import tune_process
from frontends._app.listening import ListenOptions, public_config
from frontends._app.running import run_server
from frontends._replicas.adapters import FleetAdapters
from frontends._replicas.metrics import FleetMetrics
from frontends._replicas.order import Order
from frontends._replicas.placement import count_gpus, place_replicas
from frontends._replicas.routes import parent_routes
from frontends._replicas.supervisor import Supervisor
from frontends._server.connections import ConnectionLimiter
from frontends._server.tracing.startup import check_tracing
from frontends._storage.tenants import files_folder, storages_in, sweep

_MAX_SOCKET_PATH_BYTES = 100

log = logging.getLogger("foveal")


async def serve_replicas(
    engine: Engine, options: ListenOptions, num_replicas: int, flags: frozenset[str]
) -> int:
    """Serve until a signal has drained the replicas or they cannot run, and return the exit code.

    `engine` is never entered. It gives the parent its settings, and its budget of memory for the
    bodies that it holds.
    """
    settings = engine.settings
    config = public_config(options)
    check_tracing(settings)
    if config.ssl_enabled and settings.grpc_port:
        log.warning("TLS covers the HTTP port only, and not grpc_port")
    with ExitStack() as stack:
        hangups = stack.enter_context(anyio.open_signal_receiver(signal.SIGHUP))
        folder = stack.enter_context(files_folder(settings.file_store_dir))
        storages = storages_in(folder, settings)
        placed = place_replicas(settings, num_replicas, await count_gpus(settings))
        for replica_settings in placed:
            grpc_server.check(replica_settings)
        orders = _prepare_orders(placed, options, flags, folder, stack)

        metrics = FleetMetrics()
        supervisor = Supervisor(orders, before_stop=metrics.take_last_counts)
        connection_limiter = ConnectionLimiter(settings)
        state = {
            "engine": engine,
            "settings": settings,
            "metrics": metrics,
            "storages": storages,
            "supervisor": supervisor,
            "adapters": stack.enter_context(closing(FleetAdapters(supervisor))),
            "connection_limiter": connection_limiter,
        }
        app = _with_state(build_http_app(parent_routes(supervisor)), state)
        stopped = anyio.Event()

        async def supervise() -> None:
            await supervisor.run()
            stopped.set()

        async def drain() -> None:
            supervisor.begin_shutdown()
            await stopped.wait()

        def exit_code() -> int:
            return 0 if supervisor.fatal_error is None else 1

        tune_process()
        gc.freeze()
        log.info("Starting %d replicas of %s", num_replicas, settings.model)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise)
            tasks.start_soon(_restart_on_hangup, hangups, supervisor)
            tasks.start_soon(connection_limiter.watch_for_stalls)
            tasks.start_soon(sweep, storages)
            await run_server(app, config, stopped, drain, exit_code)
            tasks.cancel_scope.cancel()
    return exit_code()


def _prepare_orders(
    placed: Sequence[Settings],
    options: ListenOptions,
    flags: frozenset[str],
    folder: Path,
    stack: ExitStack,
) -> list[Order]:
    """Return each replica's order. What it names exists until `stack` closes."""
    # Only this user can enter the folder, so nobody gets round the parent's TLS or its limits.
    sockets = stack.enter_context(tempfile.TemporaryDirectory(prefix="foveal-"))
    orders = []
    for index, settings in enumerate(placed):
        socket_path = f"{sockets}/{index}"
        if len(socket_path.encode()) > _MAX_SOCKET_PATH_BYTES:
            raise StartupError("TMPDIR is too long for the path of a socket; set a shorter one")
        handover = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        order = Order(
            index=index,
            settings=settings,
            flags=flags,
            socket_path=socket_path,
            root_path=options.root_path,
            files_folder=str(folder),
            handover_descriptor=handover.fileno(),
        )
        orders.append(order)
    return orders


async def _restart_on_hangup(
    hangups: AsyncIterator[signal.Signals], supervisor: Supervisor
) -> None:
    """Restart the replicas for each SIGHUP. One that comes during a restart waits for its end."""
    async for _ in hangups:
        await supervisor.restart_in_turn()


def _with_state(http_app: ASGIApp, state: Mapping[str, object]) -> ASGIApp:
    """Return an app whose lifespan does nothing but have hypercorn hand out this state."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            await http_app(scope, receive, send)
            return
        scope["state"].update(state)
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.complete"})

    return app

"""Assembles and runs the parent of the replicas, on this process's asyncio loop."""

import gc
import logging
import resource
import signal
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import anyio
from msgspec.structs import asdict, replace
from starlette.types import ASGIApp, Receive, Scope, Send

from engine import Engine, Settings, StartupError
from frontends._app import grpc_server
from frontends._app.http_app import build_http_app
from frontends._app.lifespan import tune_process
from frontends._app.listening import ListenOptions, public_config
from frontends._app.running import run_server
from frontends._replicas.adapters import FleetAdapters
from frontends._replicas.config import ReplicaConfig
from frontends._replicas.metrics import FleetMetrics
from frontends._replicas.placement import count_gpus, place_replicas
from frontends._replicas.routes import parent_routes
from frontends._replicas.supervisor import Supervisor
from frontends._server.connections import ConnectionLimiter
from frontends._server.tracing.startup import check_tracing
from frontends._storage.tenants import files_folder, storages_in, sweep

_MAX_SOCKET_PATH_BYTES = 100
_OWN_FILES = 32
_FILES_PER_REPLICA = 6

log = logging.getLogger("foveal")


async def serve_replicas(
    settings: Settings, options: ListenOptions, num_replicas: int, flags: frozenset[str]
) -> int:
    """Serve until the replicas have drained or cannot run, and return the exit code."""
    listening = public_config(options, settings)
    check_tracing(settings)
    with ExitStack() as stack:
        hangups = stack.enter_context(anyio.open_signal_receiver(signal.SIGHUP))
        placed = place_replicas(settings, num_replicas, await count_gpus(settings))
        for replica_settings in placed:
            grpc_server.check(replica_settings)
        folder = stack.enter_context(files_folder(settings.file_store_dir))
        storages = storages_in(folder, settings)
        configs = _prepare_configs(placed, options, flags, folder, stack)

        metrics = FleetMetrics()
        supervisor = Supervisor(configs, before_stop=metrics.take_last_counts)
        tune_process()
        max_connections = _affordable_connections(settings, num_replicas)
        connection_limiter = ConnectionLimiter(max_connections, settings.client_timeout)
        state = {
            "engine": _idle_engine(settings, num_replicas),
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

        gc.freeze()
        log.info("Starting %d replicas of %s", num_replicas, settings.model)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise)
            tasks.start_soon(_restart_on_hangup, hangups, supervisor)
            tasks.start_soon(connection_limiter.watch_for_stalls)
            tasks.start_soon(sweep, storages)
            await run_server(app, listening, stopped, drain, exit_code)
            tasks.cancel_scope.cancel()
    return exit_code()


def _idle_engine(settings: Settings, num_replicas: int) -> Engine:
    """Return an engine that is never entered, whose budget is for the bodies in the parent."""
    memory_bytes = num_replicas * settings.media_memory_bytes
    return Engine(**asdict(replace(settings, media_memory_bytes=memory_bytes)))


def _affordable_connections(settings: Settings, num_replicas: int) -> int:
    """Return `max_connections`, or fewer if the limit on open files would be reached first.

    An admitted connection needs a second one to its replica, and as many again may be pending.
    """
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    affordable = max(1, (max_files - _OWN_FILES - _FILES_PER_REPLICA * num_replicas) // 3)
    if max_files == resource.RLIM_INFINITY or affordable >= settings.max_connections:
        return settings.max_connections
    log.warning(
        "max_connections is lowered to %d; raise the limit on open files (ulimit -n)", affordable
    )
    return affordable


def _prepare_configs(
    placed: Sequence[Settings],
    options: ListenOptions,
    flags: frozenset[str],
    folder: Path,
    stack: ExitStack,
) -> list[ReplicaConfig]:
    """Return each replica's config. What it names exists until `stack` closes."""
    # Only this user can enter the folder, so nobody gets round the parent's TLS or its limits.
    sockets = stack.enter_context(tempfile.TemporaryDirectory(prefix="foveal-"))
    configs = []
    for index, settings in enumerate(placed):
        socket_path = f"{sockets}/{index}"
        if len(socket_path.encode()) > _MAX_SOCKET_PATH_BYTES:
            raise StartupError("TMPDIR is too long for the path of a socket; set a shorter one")
        handover = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        config = ReplicaConfig(
            index=index,
            settings=settings,
            flags=flags,
            socket_path=socket_path,
            root_path=options.root_path,
            files_folder=str(folder),
            handover_descriptor=handover.fileno(),
        )
        configs.append(config)
    return configs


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

"""Assembles the gRPC server, which has SMG, OpenEngine, Triton and standard health on one port.

It runs on the event loop. The `grpc` extra is imported only if `grpc_port` is set.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module

from engine import Engine, Settings, StartupError
from frontends._server.listener import listen
from frontends._server.metrics import ServerMetrics
from frontends._server.reports import Tracer
from frontends._triton.model import TritonModel


def check(settings: Settings) -> None:
    """Raise `StartupError` if gRPC is asked for and could not start."""
    if settings.grpc_port is None:
        return
    try:
        for module in ("grpc", "grpc_tools", "google.protobuf", "smg_grpc_proto"):
            import_module(module)
    except ImportError as error:
        raise StartupError(
            f"grpc_port: gRPC needs the grpc extra: pip install '.[grpc]' in the clone ({error})"
        ) from None
    # grpcio does not say why it cannot bind, so the port is tried here first.
    try:
        listen(settings.grpc_host, settings.grpc_port).close()
    except StartupError as error:
        raise StartupError(f"grpc_port: {error}") from None


@asynccontextmanager
async def serving(
    engine: Engine, triton_model: TritonModel, metrics: ServerMetrics, tracer: Tracer | None
) -> AsyncIterator[None]:
    """Serve gRPC within the block, if `grpc_port` is set. Leaving the block drains the engine."""
    if engine.settings.grpc_port is None:
        yield
        return
    from frontends._openengine.service import OpenEngineService
    from frontends._server.grpc.dispatcher import Dispatcher
    from frontends._server.grpc.health import HealthService
    from frontends._server.grpc.transport import Transport
    from frontends._smg.service import SmgService
    from frontends._triton.grpc import TritonService
    from media import Pool

    async with Pool("foveal-grpc", 2) as pool:
        methods = {
            **HealthService(engine).methods(),
            **SmgService(engine, pool).methods(),
            **OpenEngineService(engine).methods(),
            **TritonService(engine, triton_model).methods(),
        }
        dispatcher = Dispatcher(engine, pool, methods, metrics, tracer)
        async with Transport(engine.settings, dispatcher.handle).run():
            yield
            # `foveal serve` has drained by now, or was told not to. Bare hypercorn never does.
            if not engine.shutdown_started:
                await engine.drain()

"""The gRPC server: SMG, OpenEngine, Triton and standard health, all on one port.

This file imports nothing of the `grpc` extra.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module

from engine import Engine, Settings, StartupError
from frontends._server.listener import listen
from frontends._server.metrics import Traffic
from frontends._triton.model import Model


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
    try:  # grpcio does not say why it cannot bind
        listen(settings.grpc_host, settings.grpc_port).close()
    except StartupError as error:
        raise StartupError(f"grpc_port: {error}") from None


@asynccontextmanager
async def serving(engine: Engine, triton: Model, traffic: Traffic) -> AsyncIterator[None]:
    """Serve while the block runs, if `grpc_port` is set. Leaving it drains."""
    if engine.settings.grpc_port is None:
        yield
        return
    from frontends._openengine.service import OpenEngine
    from frontends._server.grpc.calls import Calls
    from frontends._server.grpc.health import Health
    from frontends._server.grpc.transport import Transport
    from frontends._smg.service import Smg
    from frontends._triton.grpc import Triton
    from media import Pool

    async with Pool("foveal-grpc", 2) as pool:
        methods = {
            **Health(engine).methods(),
            **Smg(engine, pool).methods(),
            **OpenEngine(engine).methods(),
            **Triton(engine, triton).methods(),
        }
        calls = Calls(engine, pool, methods, traffic)
        async with Transport(engine.settings, calls.answer).run():
            yield
            # `foveal serve` has drained by now, or was told not to. Bare hypercorn never does.
            if not engine.shutdown_started:
                await engine.drain()

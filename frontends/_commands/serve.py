"""Implements `foveal serve` for one engine, on this process's event loop.

The server drains on a signal, and stops on a fatal error.
"""

import anyio

from engine import Engine
from frontends._app import grpc_server
from frontends._app.listening import ListenOptions, public_config
from frontends._app.running import run_server
from frontends._server.tracing.startup import check_tracing
from frontends.asgi import create_app


async def serve(engine: Engine, options: ListenOptions) -> None:
    """Serve until the engine fails or a signal has drained it. A second signal exits at once."""
    config = public_config(options, engine.settings)
    grpc_server.check(engine.settings)
    check_tracing(engine.settings)
    stopped = anyio.Event()
    app = create_app(engine, stopped.set)
    await run_server(app, config, stopped, engine.drain, lambda: 1 if engine.engine_dead else 0)

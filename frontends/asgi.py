"""Assembles the HTTP server's ASGI app, which runs on the event loop of the server's worker.

Run it with `hypercorn frontends.asgi:app`, and configure it with `FOVEAL_*` variables.
"""

import os
import signal
from collections.abc import Callable

from starlette.types import ASGIApp

from engine import Engine
from frontends._app.http_app import build_http_app
from frontends._app.lifespan import Lifespan

__all__ = ["app", "create_app"]


def _terminate_this_process() -> None:
    # Servers take this as a request to stop. It kills a hypercorn worker outright, which is what
    # ends the bare command: a worker that exited with 0 would only be started again.
    os.kill(os.getpid(), signal.SIGTERM)


def create_app(
    engine: Engine | None = None, stop: Callable[[], None] = _terminate_this_process
) -> ASGIApp:
    """Return an app that runs `engine`, or by default one configured from the environment.

    `stop` is called once if the engine dies or cannot load, unless shutdown has begun.
    """
    return Lifespan(build_http_app(), engine, stop)


app = create_app()

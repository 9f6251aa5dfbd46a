"""Assembles the HTTP server's ASGI app, which runs on the event loop of the server's worker.

Run it with `hypercorn frontends.asgi:app`, and configure it with `FOVEAL_*` variables.
"""

import os
import signal
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.types import ASGIApp

from engine import Engine
from frontends import _anthropic, _openai, _playground
from frontends._app.lifespan import Lifespan
from frontends._server import operations
from frontends._server.accepting import take_over_accepting
from frontends._server.auth import ApiKeyMiddleware
from frontends._server.connections import take_over_connections
from frontends._server.errors import EXCEPTION_HANDLERS
from frontends._server.exchange import ExchangeMiddleware
from frontends._server.origins import OriginMiddleware
from frontends._triton import http as triton

__all__ = ["app", "create_app"]

_ROUTES = (
    *operations.ROUTES,
    *_openai.ROUTES,
    *_anthropic.ROUTES,
    *triton.ROUTES,
    *_playground.ROUTES,
)
_OPEN_PATHS = (*operations.OPEN_PATHS, *triton.OPEN_PATHS, *_playground.OPEN_PATHS)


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
    take_over_accepting()
    take_over_connections()
    router = Starlette(
        routes=_ROUTES,
        middleware=[Middleware(ApiKeyMiddleware, open_paths=_OPEN_PATHS)],
        exception_handlers=EXCEPTION_HANDLERS,
    )
    # The first matching prefix wins, and None stands for OpenAI's format.
    error_formatters = {
        "/v2/rerank": None,
        "/v2": triton.format_error,
        _anthropic.PATH: _anthropic.wording,
    }
    http_app = ExchangeMiddleware(OriginMiddleware(router), _ROUTES, error_formatters)
    return Lifespan(http_app, engine, stop)


app = create_app()

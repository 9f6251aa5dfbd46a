"""The HTTP server: `hypercorn frontends.asgi:app`, set up by `FOVEAL_*` variables."""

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
from frontends._server.auth import RequireKey
from frontends._server.connections import take_over_connections
from frontends._server.errors import HANDLERS
from frontends._server.exchange import Exchanges
from frontends._server.origins import CheckOrigin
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
    """An app whose lifespan enters `engine`, by default one set up from the environment.

    `stop` is called once if the engine dies or cannot load, unless shutdown has begun.
    """
    take_over_accepting()
    take_over_connections()
    routes = Starlette(
        routes=_ROUTES,
        middleware=[Middleware(RequireKey, open_paths=_OPEN_PATHS)],
        exception_handlers=HANDLERS,
    )
    # The first that fits wins, and None stands for OpenAI's.
    wordings = {"/v2/rerank": None, "/v2": triton.wording, _anthropic.PATH: _anthropic.wording}
    return Lifespan(Exchanges(CheckOrigin(routes), _ROUTES, wordings), engine, stop)


app = create_app()

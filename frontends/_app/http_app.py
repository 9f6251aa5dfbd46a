"""Lists the HTTP routes, and wraps routes in the middleware that runs on the event loop."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Route
from starlette.types import ASGIApp

from frontends import _anthropic, _openai, _playground
from frontends._server import operations
from frontends._server.accepting import take_over_accepting
from frontends._server.auth import ApiKeyMiddleware
from frontends._server.connections import take_over_connections
from frontends._server.errors import EXCEPTION_HANDLERS
from frontends._server.exchange import ExchangeMiddleware
from frontends._server.origins import OriginMiddleware
from frontends._triton import http as triton

ROUTES = (
    *operations.ROUTES,
    *_openai.ROUTES,
    *_anthropic.ROUTES,
    *triton.ROUTES,
    *_playground.ROUTES,
)
_OPEN_PATHS = (*operations.OPEN_PATHS, *triton.OPEN_PATHS, *_playground.OPEN_PATHS)


def build_http_app(routes: Sequence[Route] = ROUTES, *, checks_origins: bool = True) -> ASGIApp:
    """Return the app that serves the routes. A replica leaves origins to its parent."""
    take_over_accepting()
    take_over_connections()
    app: ASGIApp = Starlette(
        routes=routes,
        middleware=[Middleware(ApiKeyMiddleware, open_paths=_OPEN_PATHS)],
        exception_handlers=EXCEPTION_HANDLERS,
    )
    if checks_origins:
        app = OriginMiddleware(app)
    # The first matching prefix wins, and None stands for OpenAI's format.
    error_formatters = {
        "/v2/rerank": None,
        "/v2": triton.format_error,
        _anthropic.PATH: _anthropic.wording,
    }
    return ExchangeMiddleware(app, routes, error_formatters)

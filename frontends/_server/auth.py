"""The API key."""

from collections.abc import Container
from hmac import compare_digest

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from engine import Settings
from frontends._server.errors import error_response
from frontends._server.exchange import route_path

NEEDED = "a valid API key is needed"


def key_is_valid(settings: Settings, authorization: str) -> bool:
    """`authorization` is an HTTP header, or the gRPC metadata of that name."""
    if settings.api_key is None:
        return True
    scheme, _, given = authorization.partition(" ")
    keys = [settings.api_key] if isinstance(settings.api_key, str) else settings.api_key
    sent = given.encode("latin-1", "replace")
    return scheme.lower() == "bearer" and any(compare_digest(sent, key.encode()) for key in keys)


class RequireKey:
    def __init__(self, app: ASGIApp, open_paths: Container[str]) -> None:
        self._app = app
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, app = Request(scope), self._app
        path, settings = route_path(scope), request.state.engine.settings
        is_open = path in self._open_paths or (path == "/metrics" and settings.vllm_metrics)
        header = request.headers.get
        # Anthropic's clients send the second, and a proxy may add the first for itself.
        given = (header("authorization", ""), f"Bearer {header('x-api-key', '')}")
        if not is_open and not any(key_is_valid(settings, each) for each in given):
            error = HTTPException(401, NEEDED, {"www-authenticate": "Bearer"})
            app = await error_response(request, error)
        await app(scope, receive, send)

"""The API key."""

from collections.abc import Container
from hmac import compare_digest

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from engine import Settings
from frontends._server.errors import error_response, json_response

NEEDED = "a valid API key is needed"


def key_is_valid(settings: Settings, authorization: str) -> bool:
    """`authorization` is an HTTP header, or the gRPC metadata of that name."""
    if settings.api_key is None:
        return True
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and compare_digest(
        given.encode("latin-1", "replace"), settings.api_key.encode()
    )


class RequireKey:
    def __init__(self, app: ASGIApp, open_paths: Container[str]) -> None:
        self._app = app
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, app = Request(scope), self._app
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        given = request.headers.get("authorization", "")
        if path not in self._open_paths and not key_is_valid(request.state.engine.settings, given):
            headers = {"www-authenticate": "Bearer"}
            if f"{path}/".startswith("/v2/"):  # Triton's clients expect a plain string
                app = json_response({"error": NEEDED}, 401, headers)
            else:
                app = await error_response(request, HTTPException(401, NEEDED, headers))
        await app(scope, receive, send)

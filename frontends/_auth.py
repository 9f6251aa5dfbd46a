"""The API key."""

from collections.abc import Container
from hmac import compare_digest

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from frontends._errors import error_response


class RequireKey:
    def __init__(self, app: ASGIApp, open_paths: Container[str]) -> None:
        self._app = app
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, app = Request(scope), self._app
        key = request.state.engine.settings.api_key
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if key is not None and path not in self._open_paths:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not compare_digest(
                given.encode("latin-1"), key.encode()
            ):
                error = HTTPException(
                    401, "a valid API key is needed", {"www-authenticate": "Bearer"}
                )
                app = await error_response(request, error)
        await app(scope, receive, send)

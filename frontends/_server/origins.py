"""Which web pages may use the server from a browser."""

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from frontends._server.errors import error_response


class CheckOrigin:
    """Wraps the key check: a browser's preflight has no key, and a page must be let read a 401."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, app = Request(scope), self._app
        if origin := request.headers.get("origin"):
            listed = request.state.engine.settings.allowed_origins
            if {_as_sent(origin), "*"} & set(map(_as_sent, listed)):
                app = CORSMiddleware(
                    app,
                    allow_origins=[origin],
                    allow_methods=["GET", "POST"],
                    allow_headers=["*"],
                    allow_private_network=True,
                    expose_headers=["retry-after", "x-request-id", "x-scaled-media"],
                )
            elif request.method not in ("GET", "HEAD") and not _is_own(request, origin):
                # Leaving out the CORS headers would hide the reply, but any page could still
                # make the server work and fetch: a form's POST has no preflight.
                error = HTTPException(403, "this page's origin is not in allowed_origins")
                app = await error_response(request, error)
        await app(scope, receive, send)


def _as_sent(origin: str) -> str:
    """A browser leaves out the usual port."""
    origin = origin.lower().rstrip("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _is_own(request: Request, origin: str) -> bool:
    # The browser's own word holds even behind a proxy that rewrites Host, but over plain HTTP it
    # gives that only to localhost.
    if site := request.headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    return origin.partition("://")[2] == request.headers.get("host")

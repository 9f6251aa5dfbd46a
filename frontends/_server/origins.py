"""Which web pages may use the server from a browser."""

from collections.abc import Collection
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from frontends._server import notices
from frontends._server.errors import error_response


class CheckOrigin:
    """Wraps the key check: a browser's preflight has no key, and a page must be let read a 401."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        app = self._app
        origin = request.headers.get("origin")
        allowed = {_as_sent(each) for each in request.state.engine.settings.allowed_origins}
        if origin and ("*" in allowed or _as_sent(origin) in allowed):
            app = CORSMiddleware(
                app,
                allow_origins=[origin],
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["retry-after", "x-request-id", *notices.HEADERS],
            )
        elif "*" not in allowed and _is_from_browser(request.headers):
            refusal = _refusal(request, allowed)
            if refusal is not None:
                app = await error_response(request, HTTPException(403, refusal))
        await app(scope, receive, send)


def _as_sent(origin: str) -> str:
    """A browser leaves out the usual port."""
    origin = origin.lower().rstrip("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _is_from_browser(headers: Headers) -> bool:
    """Return whether the request has a header that only browsers send.

    A same-origin GET over plain HTTP has no such header but its user agent. Every browser names
    Gecko there, whereas PowerShell also says "Mozilla", and Node.js also sends Sec-Fetch-Mode.
    """
    if headers.get("origin") or headers.get("sec-fetch-site"):
        return True
    return "Gecko" in headers.get("user-agent", "")


def _refusal(request: Request, allowed: Collection[str]) -> str | None:
    """Return why a browser's request that names no allowed origin is refused, if it is."""
    origin = request.headers.get("origin")
    # Leaving out the CORS headers would hide the reply, but any page could still make the server
    # work and fetch: a form's POST has no preflight.
    if origin and request.method not in ("GET", "HEAD") and not _is_same_origin(request, origin):
        return "this page's origin is not in allowed_origins"
    host = request.headers.get("host", "")
    if _is_our_host(host, allowed):
        return None
    own_origin = f"{request.scope['scheme']}://{host[:260]}"
    return (
        f"a browser may not use this host name; add {own_origin!r} to allowed_origins, "
        "or use the server's IP address or localhost"
    )


def _is_same_origin(request: Request, origin: str) -> bool:
    # The browser's own word holds even behind a proxy that rewrites Host, but over plain HTTP it
    # gives that only to localhost.
    if site := request.headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    return origin.partition("://")[2] == request.headers.get("host")


def _is_our_host(host: str, allowed: Collection[str]) -> bool:
    """Return whether a Host header is safe from DNS rebinding.

    The owner of any other name can point it at this server, and the browser then takes the owner's
    page for ours. Schemes and ports are not compared, as a proxy may change them.
    """
    name = _host_name(f"//{host}")
    if name is None:
        return False
    if name == "localhost" or name in map(_host_name, allowed):
        return True
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _host_name(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None

"""Decides which web pages may use the server from a browser. It runs on the event loop."""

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
from frontends._server.reports import SERVER_TIMING


class OriginMiddleware:
    """Adds CORS headers for `allowed_origins`, and refuses unsafe requests from other pages.

    It wraps the key check, because a preflight has no key and a page must be able to read a 401.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        app = self._app
        origin = request.headers.get("origin")
        settings = request.state.settings
        allowed = {_normalise_origin(entry) for entry in settings.allowed_origins}
        if origin and ("*" in allowed or _normalise_origin(origin) in allowed):
            app = CORSMiddleware(
                app,
                allow_origins=[origin],
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["retry-after", "x-request-id", SERVER_TIMING, *notices.HEADERS],
            )
        elif "*" not in allowed and _is_from_browser(request.headers):
            refusal = _refusal_reason(request, allowed)
            if refusal is not None:
                app = await error_response(request, HTTPException(403, refusal))
        await app(scope, receive, send)


def _normalise_origin(origin: str) -> str:
    """Return the origin as a browser sends it, in lower case and without the default port."""
    origin = origin.lower().rstrip("/")
    default_port = ":443" if origin.startswith("https:") else ":80"
    return origin.removesuffix(default_port)


def _is_from_browser(headers: Headers) -> bool:
    """Return whether the request has a header that only browsers send.

    A same-origin GET over plain HTTP has no such header but its user agent. Every browser names
    Gecko there, whereas PowerShell also says "Mozilla", and Node.js also sends Sec-Fetch-Mode.
    """
    if headers.get("origin") or headers.get("sec-fetch-site"):
        return True
    return "Gecko" in headers.get("user-agent", "")


def _refusal_reason(request: Request, allowed: Collection[str]) -> str | None:
    """Return why a browser's request that names no allowed origin is refused, if it is."""
    origin = request.headers.get("origin")
    # Leaving out the CORS headers would hide the reply, but any page could still make the server
    # work and fetch: a form's POST has no preflight.
    if origin and request.method not in ("GET", "HEAD") and not _is_same_origin(request, origin):
        return "this page's origin is not in allowed_origins"
    host = request.headers.get("host", "")
    if _is_our_host(host, allowed):
        return None
    server_origin = f"{request.scope['scheme']}://{host[:260]}"
    return (
        f"a browser may not use this host name; add {server_origin!r} to allowed_origins, "
        "or use the server's IP address or localhost"
    )


def _is_same_origin(request: Request, origin: str) -> bool:
    """Return whether the page that sent the request came from this server."""
    # Sec-Fetch-Site is right even behind a proxy that rewrites Host. But over plain HTTP, a browser
    # sends it only to localhost.
    fetch_site = request.headers.get("sec-fetch-site")
    if fetch_site:
        return fetch_site in ("same-origin", "none")
    _, _, origin_host = origin.partition("://")
    return origin_host == request.headers.get("host")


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

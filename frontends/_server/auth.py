"""Checks the API key, and keeps the callers with different keys apart."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from hmac import compare_digest

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from engine import Engine, Settings
from frontends._server.errors import error_response
from frontends._server.exchange import route_path

NEEDED = "a valid API key is needed"
ANYONE = ""  # the tenant of a server that has no key

current_tenant: ContextVar[str] = ContextVar("foveal_caller", default=ANYONE)


def tenant_of(settings: Settings, authorization: str) -> str | None:
    """Return a name for the caller's key, or None if it has no valid one.

    `authorization` is an HTTP header, or the gRPC metadata of that name.
    """
    if settings.api_key is None:
        return ANYONE
    scheme, _, given = authorization.partition(" ")
    if scheme.lower() != "bearer":
        return None
    keys = [settings.api_key] if isinstance(settings.api_key, str) else settings.api_key
    sent = given.encode("latin-1", "replace")
    for number, key in enumerate(keys):
        if compare_digest(sent, key.encode()):
            return f"key {number}"
    return None


@contextmanager
def serving(engine: Engine, tenant: str) -> Iterator[None]:
    """Within the block, the engine's caches and the ids of running requests are that tenant's."""
    token = current_tenant.set(tenant)
    try:
        with engine.tenant(tenant or None):
            yield
    finally:
        current_tenant.reset(token)


class RequireKey:
    def __init__(self, app: ASGIApp, open_paths: Container[str]) -> None:
        self._app = app
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        engine: Engine = request.state.engine
        path = route_path(scope)
        if path in self._open_paths or (path == "/metrics" and engine.settings.vllm_metrics):
            await self._app(scope, receive, send)
            return
        # Anthropic's clients send x-api-key, and a proxy may add an Authorization for itself.
        tenant = tenant_of(engine.settings, f"Bearer {request.headers.get('x-api-key', '')}")
        if tenant is None:
            tenant = tenant_of(engine.settings, request.headers.get("authorization", ""))
        if tenant is None:
            error = HTTPException(401, NEEDED, {"www-authenticate": "Bearer"})
            response = await error_response(request, error)
            await response(scope, receive, send)
            return
        with serving(engine, tenant):
            await self._app(scope, receive, send)

"""Checks API keys, on the event loop. Each key is a tenant, with its own caches and request ids."""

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

KEY_REQUIRED_MESSAGE = "a valid API key is needed"
# Every caller has this tenant if the server has no key.
ANONYMOUS_TENANT = ""

current_tenant: ContextVar[str] = ContextVar("foveal_caller", default=ANONYMOUS_TENANT)


def keys_by_tenant(settings: Settings) -> dict[str, str]:
    """Return every tenant with its key, which is empty if the server has none."""
    if settings.api_key is None:
        return {ANONYMOUS_TENANT: ""}
    keys = [settings.api_key] if isinstance(settings.api_key, str) else settings.api_key
    return {f"key {index}": key for index, key in enumerate(dict.fromkeys(keys))}


def authenticate(settings: Settings, authorization: str) -> str | None:
    """Return the tenant of the caller's key, or None if the caller has no valid key.

    `authorization` is an HTTP header, or the gRPC metadata of that name.
    """
    if settings.api_key is None:
        return ANONYMOUS_TENANT
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "bearer":
        return None
    sent_key = credentials.encode("latin-1", "replace")
    for tenant, key in keys_by_tenant(settings).items():
        if compare_digest(sent_key, key.encode()):
            return tenant
    return None


@contextmanager
def tenant_scope(engine: Engine, tenant: str) -> Iterator[None]:
    """Use this tenant's caches and request ids within the block."""
    token = current_tenant.set(tenant)
    try:
        with engine.tenant(tenant or None):
            yield
    finally:
        current_tenant.reset(token)


def _authenticate_request(settings: Settings, request: Request) -> str | None:
    """Return the tenant of the key in either header, or None if neither has a valid key."""
    # Anthropic's clients send x-api-key, and a proxy may add an Authorization for itself.
    api_key = request.headers.get("x-api-key", "")
    tenant = authenticate(settings, f"Bearer {api_key}")
    if tenant is not None:
        return tenant
    return authenticate(settings, request.headers.get("authorization", ""))


class ApiKeyMiddleware:
    """Refuses a request without a valid key, except on `open_paths`, and sets its tenant."""

    def __init__(self, app: ASGIApp, open_paths: Container[str]) -> None:
        self._app = app
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        engine: Engine = request.state.engine
        path = route_path(scope)
        is_open_metrics = path == "/metrics" and engine.settings.vllm_metrics
        if path in self._open_paths or is_open_metrics:
            await self._app(scope, receive, send)
            return
        tenant = _authenticate_request(engine.settings, request)
        if tenant is None:
            error = HTTPException(401, KEY_REQUIRED_MESSAGE, {"www-authenticate": "Bearer"})
            response = await error_response(request, error)
            await response(scope, receive, send)
            return
        with tenant_scope(engine, tenant):
            await self._app(scope, receive, send)

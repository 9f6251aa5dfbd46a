"""Says which routes the parent answers itself, and serves those for health and metrics.

They run on the parent's event loop.
"""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from frontends._app.http_app import ROUTES
from frontends._replicas import adapters
from frontends._replicas.forwarding import Forwarder
from frontends._replicas.supervisor import Supervisor
from frontends._server.errors import json_response


def parent_routes(supervisor: Supervisor) -> list[Route]:
    """Return the routes of a single server, with the parent's endpoints."""
    forwarder = Forwarder(supervisor)
    own_endpoints = {
        "/health": _health,
        "/ping": _health,
        "/live": _live,
        "/metrics": _metrics,
        "/v1/load_lora_adapter": adapters.load_adapter,
        "/v1/unload_lora_adapter": adapters.unload_adapter,
        "/v2/health/ready": _triton_ready,
        "/v2/health/live": _triton_live,
    }
    routes = []
    for route in ROUTES:
        needs_no_model = route.path in ("/", "/version") or route.path.startswith("/v1/files")
        if needs_no_model:
            routes.append(route)
        else:
            endpoint = own_endpoints.get(route.path, forwarder)
            routes.append(Route(route.path, endpoint, methods=route.methods))
    return routes


def _status_response(supervisor: Supervisor, is_good: bool) -> Response:
    body: dict[str, object] = {
        "status": supervisor.state,
        "replicas": [replica.state for replica in supervisor.replicas],
    }
    if supervisor.fatal_error is not None:
        body["error"] = supervisor.fatal_error
    return json_response(body, 200 if is_good else 503)


async def _health(request: Request) -> Response:
    supervisor: Supervisor = request.state.supervisor
    return _status_response(supervisor, is_good=supervisor.state == "ready")


async def _live(request: Request) -> Response:
    supervisor: Supervisor = request.state.supervisor
    return _status_response(supervisor, is_good=supervisor.state != "dead")


async def _triton_ready(request: Request) -> Response:
    state = request.state.supervisor.state
    return Response() if state == "ready" else json_response({"error": state}, 503)


async def _triton_live(request: Request) -> Response:
    state = request.state.supervisor.state
    return Response() if state != "dead" else json_response({"error": state}, 503)


async def _metrics(request: Request) -> Response:
    text = await request.state.metrics.render_all(request.state.supervisor.replicas)
    return Response(text, media_type="text/plain; version=0.0.4")

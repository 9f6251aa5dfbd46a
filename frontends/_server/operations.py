"""Serves the routes for readiness, liveness, metrics and the version, on the event loop."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine import Engine, summarise
from frontends._server.errors import json_response
from frontends._server.status import VERSION, engine_state


def _status_body(engine: Engine) -> dict[str, str]:
    body: dict[str, str] = {"status": engine_state(engine)}
    error = engine.fatal_error
    if error is not None:
        body["error"] = summarise(error)
    return body


async def health(request: Request) -> Response:
    """Answer 200 if the engine is ready for requests, and 503 otherwise."""
    engine: Engine = request.state.engine
    return json_response(_status_body(engine), 200 if engine.check_health() else 503)


async def live(request: Request) -> Response:
    """Answer 503 if the engine is dead, and 200 otherwise."""
    engine: Engine = request.state.engine
    return json_response(_status_body(engine), 503 if engine.engine_dead else 200)


async def metrics(request: Request) -> Response:
    """Answer with all metrics in Prometheus's text format."""
    return Response(request.state.metrics.render(), media_type="text/plain; version=0.0.4")


async def version(request: Request) -> Response:
    """Answer with Foveal's version."""
    return json_response({"version": VERSION})


ROUTES = (
    Route("/health", health),
    Route("/ping", health, methods=["GET", "POST"]),  # SageMaker checks health here.
    Route("/live", live),
    Route("/metrics", metrics),
    Route("/version", version),
)
# These paths need no API key.
OPEN_PATHS = ("/health", "/ping", "/live", "/version")

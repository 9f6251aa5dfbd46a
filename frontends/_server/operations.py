"""Readiness, liveness, metrics and the version."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine import Engine, summarise
from frontends._server.errors import json_response
from frontends._server.status import VERSION, state


def _status(engine: Engine) -> dict[str, str]:
    error = engine.fatal_error
    return {"status": state(engine)} | ({} if error is None else {"error": summarise(error)})


async def health(request: Request) -> Response:
    engine: Engine = request.state.engine
    return json_response(_status(engine), 200 if engine.check_health() else 503)


async def live(request: Request) -> Response:
    engine: Engine = request.state.engine
    return json_response(_status(engine), 503 if engine.engine_dead else 200)


async def metrics(request: Request) -> Response:
    return Response(request.state.traffic.render(), media_type="text/plain; version=0.0.4")


async def version(request: Request) -> Response:
    return json_response({"version": VERSION})


ROUTES = (
    Route("/health", health),
    Route("/ping", health, methods=["GET", "POST"]),  # SageMaker's name for it
    Route("/live", live),
    Route("/metrics", metrics),
    Route("/version", version),
)
OPEN_PATHS = ("/health", "/ping", "/live", "/version")

"""`/v1/models`."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from engine import Engine
from frontends._server import status
from frontends._server.errors import UnknownModelError, json_response


def served_name(engine: Engine, asked: str | None = None) -> str:
    """The model's name in the API. A request may leave it out, but may not ask for another."""
    name = status.served_name(engine)
    if asked and asked != name:
        raise UnknownModelError(f"this server has {name!r}, not {asked[:100]!r}", "model")
    return name


def _card(engine: Engine, asked: str | None = None) -> dict[str, Any]:
    return {
        "id": served_name(engine, asked),
        "object": "model",
        "created": 0,
        "owned_by": "foveal",
        "max_model_len": engine.info and engine.info.max_model_len,
    }


async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_card(request.state.engine)]})


async def show_model(request: Request) -> Response:
    return json_response(_card(request.state.engine, request.path_params["name"]))

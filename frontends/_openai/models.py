"""`/v1/models`."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from engine import Engine
from frontends._server.errors import json_response
from frontends._server.status import served_name


def _card(engine: Engine, name: str) -> dict[str, Any]:
    served_name(engine, name)
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "foveal",
        "max_model_len": engine.info and engine.info.max_model_len,
    }


async def list_models(request: Request) -> Response:
    engine: Engine = request.state.engine
    cards = [_card(engine, name) for name in engine.settings.served_model_names]
    return json_response({"object": "list", "data": cards})


async def show_model(request: Request) -> Response:
    return json_response(_card(request.state.engine, request.path_params["name"]))

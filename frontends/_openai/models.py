"""`/v1/models`."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from engine import Engine
from frontends._server.errors import json_response
from frontends._server.status import adapter_option, served_name


def _card(engine: Engine, name: str) -> dict[str, Any]:
    adapter = {"parent": served_name(engine)} if adapter_option(engine, name) else {}
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "foveal",
        "max_model_len": engine.info and engine.info.max_model_len,
        **adapter,
    }


async def list_models(request: Request) -> Response:
    engine: Engine = request.state.engine
    names = (*engine.settings.served_model_names, *engine.settings.lora_modules)
    cards = [_card(engine, name) for name in names]
    return json_response({"object": "list", "data": cards})


async def show_model(request: Request) -> Response:
    return json_response(_card(request.state.engine, request.path_params["name"]))

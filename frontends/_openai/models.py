"""Serves `/v1/models`, on the event loop."""

from starlette.requests import Request
from starlette.responses import Response

from engine import Engine
from frontends._openai.fields import Json
from frontends._server.errors import json_response
from frontends._server.status import adapter_option, served_name


async def list_models(request: Request) -> Response:
    """Return a card for each of the model's names, and for each LoRA adapter."""
    engine: Engine = request.state.engine
    names = (*engine.settings.served_model_names, *engine.adapters)
    cards = [_model_card(engine, name) for name in names]
    return json_response({"object": "list", "data": cards})


async def show_model(request: Request) -> Response:
    """Return the card of the model or the adapter that the path names."""
    return json_response(_model_card(request.state.engine, request.path_params["name"]))


def _model_card(engine: Engine, name: str) -> Json:
    is_adapter = bool(adapter_option(engine, name))  # This also refuses an unknown name.
    card = {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "foveal",
        "max_model_len": engine.info.max_model_len if engine.info else None,
    }
    if is_adapter:
        card["parent"] = served_name(engine)
    return card

"""OpenAI's HTTP API."""

from starlette.routing import Route

from frontends._openai.chat import ChatCompletions
from frontends._openai.models import list_models, show_model

ROUTES = (
    Route("/v1/chat/completions", ChatCompletions(), methods=["POST"]),
    Route("/v1/models", list_models),
    Route("/v1/models/{name:path}", show_model),
)

"""Serves Anthropic's Messages API.

A request is translated into an OpenAI chat, whose reader checks most of it.
"""

from starlette.routing import Route

from frontends._anthropic.errors import wording
from frontends._anthropic.request import count_tokens, read
from frontends._openai.endpoint import Endpoint

__all__ = ["PATH", "ROUTES", "wording"]

PATH = "/v1/messages"
ROUTES = (
    Route(PATH, Endpoint(read), methods=["POST"]),
    Route(f"{PATH}/count_tokens", count_tokens, methods=["POST"]),
)

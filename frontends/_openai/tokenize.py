"""`/tokenize`: what a request's prompt costs, without running the model."""

from contextlib import ExitStack

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from engine import Engine, InvalidRequestError
from frontends._openai import chat, completions
from frontends._server.errors import json_response, renaming


async def tokenize(request: Request) -> Response:
    """Reads the body as its own route would, so that the count is the one in `usage`."""
    engine: Engine = request.state.engine
    with ExitStack() as held:
        body = await request.state.bodies.read_json(request, held)
        read = chat.read if body.get("prompt") is None else completions.read
        job, _ = await anyio.to_thread.run_sync(read, engine, body, request.state.request_id)
        if len(job.prompts) > 1:
            raise InvalidRequestError("must be a single prompt", "prompt")
        with renaming(job.names):
            tokens = await engine.tokenize(job.prompts[0], **job.options)
    return json_response(
        {
            "count": len(tokens.token_ids),
            "max_model_len": engine.info and engine.info.max_model_len,
            "tokens": tokens.token_ids,
            "media_tokens": tokens.media_tokens,
            "page_counts": tokens.page_counts,
        }
    )

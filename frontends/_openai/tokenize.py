"""Serves the routes that count tokens or turn them into text, none of which runs the model.

The handlers run on the event loop, and read a prompt's body in a worker thread.
"""

from contextlib import ExitStack
from typing import Any

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from engine import Engine, InvalidRequestError, Tokens
from frontends._openai import chat, completions, responses
from frontends._openai.fields import Json
from frontends._openai.request_object import RequestObject, read_as
from frontends._openai.writer import Reader, Writer
from frontends._server.choices import Job
from frontends._server.errors import json_response, renaming
from frontends._server.notices import current_notices
from frontends._server.numbers import whole_numbers
from frontends._server.status import served_name


class _DetokenizeFields(RequestObject, frozen=True):
    tokens: list[Any]
    model: str | None = None


async def tokenize_prompt(request: Request, read: Reader) -> Tokens:
    """Return the tokens of the prompt in the request's body.

    `read` is the reader of the route that would generate, so the count is the one in its `usage`.
    """
    engine: Engine = request.state.engine
    with ExitStack() as body_stack:
        body = await request.state.bodies.read_json(request, body_stack)
        job, _ = await anyio.to_thread.run_sync(read, engine, body, request.state.request_id)
        if len(job.prompts) > 1:
            raise InvalidRequestError("must be a single prompt", "prompt")
        with renaming(job.names):
            options = {**job.options, "max_tokens": job.params.max_tokens}
            tokens = await engine.tokenize(job.prompts[0], **options)
    current_notices().add_result(tokens, job.names)
    return tokens


async def tokenize(request: Request) -> Response:
    """Return the tokens of a chat or of a text completion's prompt."""
    engine: Engine = request.state.engine
    tokens = await tokenize_prompt(request, _read_chat_or_completion)
    return json_response(
        {
            "count": len(tokens.token_ids),
            "max_model_len": engine.info.max_model_len if engine.info else None,
            "tokens": tokens.token_ids,
            "media_tokens": tokens.media_tokens,
            "page_counts": tokens.page_counts,
        }
    )


async def count_response_tokens(request: Request) -> Response:
    """Return the number of tokens in the prompt of a request for a response."""
    tokens = await tokenize_prompt(request, responses.read)
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokens.token_ids)})


async def tokenizer_info(request: Request) -> Response:
    """Return the engine's description of its tokenizer."""
    engine: Engine = request.state.engine
    return json_response(engine.tokenizer_info())


async def detokenize(request: Request) -> Response:
    """Return the text of the request's token ids."""
    engine: Engine = request.state.engine
    with ExitStack() as body_stack, renaming({"token_ids": "tokens"}):
        body = await request.state.bodies.read_json(request, body_stack)
        fields: _DetokenizeFields = read_as(body, _DetokenizeFields)
        served_name(engine, fields.model)  # This refuses an unknown model.
        text = await engine.detokenize(whole_numbers(fields.tokens))
        return json_response({"prompt": text})


def _read_chat_or_completion(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    if body.get("prompt") is None:
        return chat.read(engine, body, request_id)
    if body["prompt"] == "":
        # A completion refuses an empty prompt, but it has a count. In a list, it is let through.
        body = body | {"prompt": [""]}
    return completions.read(engine, body, request_id)

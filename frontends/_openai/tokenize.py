"""`/tokenize`, `/detokenize` and `/tokenizer_info`, none of which runs the model."""

from contextlib import ExitStack
from typing import Any

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from engine import Engine, InvalidRequestError, Tokens
from frontends._openai import chat, completions
from frontends._openai.fields import Json, RequestObject, read_as, whole_numbers
from frontends._openai.writer import Reader, Writer
from frontends._server.choices import Job
from frontends._server.errors import json_response, renaming
from frontends._server.notices import current_notices
from frontends._server.status import served_name


class _Detokenize(RequestObject, frozen=True):
    tokens: list[Any]
    model: str | None = None


async def counted(request: Request, read: Reader) -> Tokens:
    """Reads the body as its own route would, so that the count is the one in `usage`."""
    engine: Engine = request.state.engine
    with ExitStack() as held:
        body = await request.state.bodies.read_json(request, held)
        job, _ = await anyio.to_thread.run_sync(read, engine, body, request.state.request_id)
        if len(job.prompts) > 1:
            raise InvalidRequestError("must be a single prompt", "prompt")
        with renaming(job.names):
            options = {**job.options, "max_tokens": job.params.max_tokens}
            tokens = await engine.tokenize(job.prompts[0], **options)
    current_notices().add_result(tokens, job.names)
    return tokens


def _read_either(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    if body.get("prompt") == "":  # no completion starts from it, but it has a count
        body = body | {"prompt": [""]}
    read = chat.read if body.get("prompt") is None else completions.read
    return read(engine, body, request_id)


async def tokenize(request: Request) -> Response:
    engine: Engine = request.state.engine
    tokens = await counted(request, _read_either)
    return json_response(
        {
            "count": len(tokens.token_ids),
            "max_model_len": engine.info and engine.info.max_model_len,
            "tokens": tokens.token_ids,
            "media_tokens": tokens.media_tokens,
            "page_counts": tokens.page_counts,
        }
    )


async def tokenizer_info(request: Request) -> Response:
    engine: Engine = request.state.engine
    return json_response(engine.tokenizer_info())


async def detokenize(request: Request) -> Response:
    engine: Engine = request.state.engine
    with ExitStack() as held, renaming({"token_ids": "tokens"}):
        body = await request.state.bodies.read_json(request, held)
        fields: _Detokenize = read_as(body, _Detokenize)
        served_name(engine, fields.model)
        return json_response({"prompt": await engine.detokenize(whole_numbers(fields.tokens))})

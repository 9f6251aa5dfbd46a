"""Runs a request to `/v1/embeddings` or `/rerank`, which has many inputs and one whole reply.

It runs on the event loop, and reads the request and writes the reply in a worker thread.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import anyio.to_thread
import msgspec
from starlette.requests import Request
from starlette.responses import Response

from engine import Embedding, Engine, InvalidRequestError, Relevance
from frontends._openai.fields import Json, adopt_request_id
from frontends._server.errors import json_response, renaming
from frontends._server.notices import current_notices

_MAX_INPUTS = 2048  # This is OpenAI's limit.

_Results: TypeAlias = Sequence[Embedding] | Sequence[Relevance]


class PoolingJob(msgspec.Struct, frozen=True, kw_only=True):
    """The work that a request to embed or to rerank asks for."""

    # There is one for each input, with its content parts.
    chats: Sequence[Any]
    # This calls the engine.
    run: Callable[[], Awaitable[_Results]]
    # This makes the reply from the results and their usage, in a worker thread.
    write: Callable[[Any, Json], Json]
    # This maps the engine's name for a field to the caller's.
    names: Mapping[str, str]
    # If this is set, it changes the reply that is sent over HTTP.
    reshape_for_gateway: Callable[[Json], object] | None = None

    async def answer(self) -> tuple[Json, _Results]:
        """Run the engine, and return the reply and the results that it was made from."""
        with renaming(self.names):
            results = await self.run()
        for result in results:
            current_notices().add_result(result, self.names)
        num_prompt_tokens = sum(result.usage.prompt_tokens for result in results)
        num_cached_tokens = sum(result.usage.cached_tokens for result in results)
        usage = {
            "prompt_tokens": num_prompt_tokens,
            "total_tokens": num_prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }
        reply = await anyio.to_thread.run_sync(self.write, results, usage)
        return reply, results


# A reader takes the body and the request's id.
PoolingReader: TypeAlias = Callable[[Engine, Json, str], PoolingJob]


def check_num_inputs(inputs: Sequence[object], param: str, minimum: int = 1) -> None:
    """Refuse a request that has too few or too many inputs."""
    if not minimum <= len(inputs) <= _MAX_INPUTS:
        raise InvalidRequestError(f"must have {minimum} to {_MAX_INPUTS:,} entries", param)


async def serve(read: PoolingReader, request: Request) -> Response:
    """Answer an HTTP request to the route whose reader is `read`."""
    state = request.state
    with ExitStack() as body_stack:
        body = await state.bodies.read_json(request, body_stack)
        adopt_request_id(state, body)
        lookup = await anyio.to_thread.run_sync(read, state.engine, body, state.request_id)
        reply, results = await lookup.answer()
    num_prompt_tokens = reply["usage"]["prompt_tokens"]
    num_cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    state.note = f"inputs={len(results)} prompt={num_prompt_tokens} cached={num_cached_tokens}"
    if lookup.reshape_for_gateway:
        return json_response(lookup.reshape_for_gateway(reply))
    return json_response(reply)

"""What `/v1/embeddings` and `/rerank` share: many inputs, and one whole reply."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import anyio.to_thread
import msgspec
from starlette.requests import Request
from starlette.responses import Response

from engine import Embedding, Engine, InvalidRequestError, Relevance
from frontends._openai.fields import Json, own_id
from frontends._server.errors import json_response, renaming
from frontends._server.notices import current_notices

_MOST_INPUTS = 2048  # OpenAI's

Results: TypeAlias = Sequence[Embedding] | Sequence[Relevance]


class Lookup(msgspec.Struct, frozen=True):
    """What such a request asks for. `write` takes the results and their usage, in a worker."""

    chats: Sequence[Any]  # one for each input, with its content parts
    run: Callable[[], Awaitable[Results]]
    write: Callable[[Any, Json], Json]
    names: Mapping[str, str]  # from the engine's name for a field to the caller's
    for_gateway: Callable[[Json], object] | None = None  # reshapes the reply, over HTTP

    async def answer(self) -> tuple[Json, Results]:
        with renaming(self.names):
            results = await self.run()
        for result in results:
            current_notices().add_result(result, self.names)
        tokens = sum(each.usage.prompt_tokens for each in results)
        cached = {"cached_tokens": sum(each.usage.cached_tokens for each in results)}
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": cached}
        return await anyio.to_thread.run_sync(self.write, results, usage), results


# Takes the body and the request's id.
LookupReader: TypeAlias = Callable[[Engine, Json, str], Lookup]


def check_count(inputs: Sequence[object], param: str, least: int = 1) -> None:
    if not least <= len(inputs) <= _MOST_INPUTS:
        raise InvalidRequestError(f"must have {least} to {_MOST_INPUTS:,} entries", param)


async def serve(read: LookupReader, request: Request) -> Response:
    state = request.state
    with ExitStack() as held:
        body = await state.bodies.read_json(request, held)
        if (own := own_id(body)) and not state.named:
            state.request_id = own
        lookup = await anyio.to_thread.run_sync(read, state.engine, body, state.request_id)
        reply, results = await lookup.answer()
    usage = reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    state.note = f"inputs={len(results)} prompt={usage['prompt_tokens']} cached={cached}"
    if lookup.for_gateway:
        return json_response(lookup.for_gateway(reply))
    return json_response(reply)

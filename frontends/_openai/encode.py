"""`/v1/media/encode`: one content part's embeddings, as safetensors."""

from contextlib import ExitStack

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from engine import Engine
from frontends._openai.fields import Json, MediaFields, read_fields
from frontends._server.errors import renaming
from frontends._server.status import served_name


class _EncodeFields(MediaFields, frozen=True, kw_only=True):
    input: Json


async def encode(request: Request) -> Response:
    engine: Engine = request.state.engine
    with ExitStack() as held:
        fields = read_fields(await request.state.bodies.read_json(request, held), _EncodeFields)
        served_name(engine, fields.model)
        with renaming({"item": "input", "messages": "input"}):
            encoded = await engine.encode(fields.input, **fields.options())
    data = await anyio.to_thread.run_sync(encoded.to_bytes)
    return Response(data, media_type="application/octet-stream")

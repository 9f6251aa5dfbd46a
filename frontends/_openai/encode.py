"""`/v1/media/encode`: one content part's embeddings, as safetensors."""

from contextlib import ExitStack

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from engine import Engine
from frontends._openai.fields import Json, MediaFields, read_fields
from frontends._server.errors import callers_name, renaming
from frontends._server.notices import current_notices
from frontends._server.status import served_name

_NAMES = {"item": "input", "messages": "input"}


class _EncodeFields(MediaFields, frozen=True, kw_only=True):
    input: Json


async def encode(request: Request) -> Response:
    engine: Engine = request.state.engine
    with ExitStack() as held:
        fields = read_fields(await request.state.bodies.read_json(request, held), _EncodeFields)
        served_name(engine, fields.model)
        with renaming(_NAMES):
            encoded = await engine.encode(fields.input, **fields.options())
    current_notices().add_ignored(callers_name(each, _NAMES) for each in encoded.ignored_fields)
    data = await anyio.to_thread.run_sync(encoded.to_bytes)
    return Response(data, media_type="application/octet-stream")

"""Serves `/v1/media/encode`, which returns one content part's embeddings as safetensors.

It runs on the event loop, and serialises the tensors in a worker thread.
"""

from contextlib import ExitStack

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from engine import Engine
from frontends._openai.fields import Json, MediaFields, read_fields
from frontends._server.errors import callers_name, renaming
from frontends._server.notices import current_notices
from frontends._server.status import adapter_option
from frontends._storage.file_parts import part_with_file

# This maps the engine's names for the part to the caller's.
_NAMES = {"item": "input", "messages": "input"}


class _EncodeFields(MediaFields, frozen=True, kw_only=True):
    input: Json


async def encode(request: Request) -> Response:
    """Run the encoder on the request's content part, and return the embeddings."""
    engine: Engine = request.state.engine
    with ExitStack() as body_stack:
        body = await request.state.bodies.read_json(request, body_stack)
        fields = read_fields(body, _EncodeFields)
        options: Json = fields.engine_options() | adapter_option(engine, fields.model)
        part = part_with_file(fields.input, "input")
        with renaming(_NAMES):
            encoded = await engine.encode(part, **options)
    current_notices().add_ignored(callers_name(path, _NAMES) for path in encoded.ignored_fields)
    data = await anyio.to_thread.run_sync(encoded.to_bytes)
    return Response(data, media_type="application/octet-stream")

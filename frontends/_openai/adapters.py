"""Serves vLLM's `/v1/load_lora_adapter` and `/v1/unload_lora_adapter`, on the event loop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from engine import AdapterNotFoundError, Engine
from frontends._openai.request_object import RequestObject, read_as
from frontends._server.body import BodyReader
from frontends._server.errors import NotFoundError

LOAD_PATH = "/v1/load_lora_adapter"
UNLOAD_PATH = "/v1/unload_lora_adapter"


class LoadFields(RequestObject, frozen=True):
    """The body of a request that loads an adapter."""

    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadFields(RequestObject, frozen=True):
    """The body of a request that unloads an adapter."""

    lora_name: str
    lora_int_id: Any = None  # vLLM takes this too, and goes by the name.


Fields = TypeVar("Fields", LoadFields, UnloadFields)


async def read_change(request: Request, struct: type[Fields]) -> Fields:
    """Return the request's fields. As in vLLM, the routes answer 404 unless they are turned on."""
    engine: Engine = request.state.engine
    if not engine.settings.allow_runtime_lora:
        raise NotFoundError("this route needs a server that is started with allow_runtime_lora")
    with ExitStack() as body_stack:
        body = await BodyReader(engine).read_json(request, body_stack)
        fields: Fields = read_as(body, struct)
    return fields


async def load_adapter(request: Request) -> Response:
    """Load an adapter, and answer once requests can name it."""
    engine: Engine = request.state.engine
    fields = await read_change(request, LoadFields)
    with _as_not_found():
        await engine.load_lora_adapter(
            fields.lora_name, fields.lora_path, load_inplace=fields.load_inplace
        )
    return PlainTextResponse(f"Success: LoRA adapter '{fields.lora_name}' added successfully.")


async def unload_adapter(request: Request) -> Response:
    """Unload an adapter, without waiting for its running requests."""
    engine: Engine = request.state.engine
    fields = await read_change(request, UnloadFields)
    with _as_not_found():
        await engine.unload_lora_adapter(fields.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{fields.lora_name}' removed successfully.")


@contextmanager
def _as_not_found() -> Iterator[None]:
    try:
        yield
    except AdapterNotFoundError as error:
        raise NotFoundError(error.message, error.param) from None

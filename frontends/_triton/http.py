"""The routes under `/v2`."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from engine import EngineError, InvalidRequestError
from frontends._server.errors import json_response
from frontends._server.events import EventStream
from frontends._server.status import reason
from frontends._triton.bodies import JSON_LENGTH, head, infer_response, read_generate, read_infer
from frontends._triton.model import Inference, Model, Outputs, Reply


class _Endpoint:
    """A bare ASGI app, so that a handler can stream inside its `async with`.

    A handler that returns None has sent its reply.
    """

    def __init__(self, handle: Callable[[Request, Send], Awaitable[Response | None]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if response := await self._handle(Request(scope, receive), send):
            await response(scope, receive, send)


def wording(status: int, error: dict[str, Any]) -> object:
    """Triton's clients expect a plain string."""
    return {"error": error["message"]}


def _named(request: Request) -> tuple[str, str]:
    """The model and its version. A name may hold slashes, as the hub's do."""
    name, _, version = request.path_params["model"].partition("/versions/")
    return name, version


async def _live(request: Request, send: Send) -> Response:
    engine = request.state.engine
    return json_response({"error": reason(engine)}, 503) if engine.engine_dead else Response()


async def _ready(request: Request, send: Send) -> Response:
    if request.path_params:
        request.state.triton.check_name(*_named(request))
    engine = request.state.engine
    return Response() if engine.check_health() else json_response({"error": reason(engine)}, 503)


async def _server(request: Request, send: Send) -> Response:
    return json_response(request.state.triton.server_metadata())


async def _metadata(request: Request, send: Send) -> Response:
    return json_response(request.state.triton.metadata(*_named(request)))


async def _config(request: Request, send: Send) -> Response:
    return json_response(request.state.triton.config(*_named(request)))


async def _index(request: Request, send: Send) -> Response:
    body: dict[str, Any] = {}
    if request.headers.get("content-length", "0") != "0":
        with ExitStack() as held:
            body = await request.state.bodies.read_json(request, held)
    return json_response(request.state.triton.index(bool(body.get("ready"))))


async def _unknown(request: Request, send: Send) -> Response:
    raise HTTPException(404, "this part of Triton's protocol is not served")


async def _infer(request: Request, send: Send) -> Response:
    async with AsyncExitStack() as stack:
        reply, in_binary = await _start_infer(request, stack)
        return infer_response(reply, await reply.whole(), in_binary)


async def _start_infer(request: Request, stack: AsyncExitStack) -> tuple[Reply, set[str]]:
    """A function of its own, so that the body is gone once the media has been loaded."""
    model: Model = request.state.triton
    if request.headers.get("content-encoding", "identity") != "identity":
        raise InvalidRequestError("compressed bodies are not supported")
    length = request.headers.get(JSON_LENGTH)
    if length is not None and not (length.isdecimal() and len(length) < 20):
        raise InvalidRequestError("must be a number of bytes", JSON_LENGTH)
    with ExitStack() as held:
        body = await request.state.bodies.read(request, held, int(length) if length else None)
        inference, in_binary = read_infer(*_named(request), *body)
        return await model.start(inference, stack, streams=False), in_binary


async def _generate(request: Request, send: Send) -> Response:
    model: Model = request.state.triton
    async with AsyncExitStack() as stack:
        with ExitStack() as held:
            reply = await model.start(await _read_generate(request, held), stack, streams=False)
        return json_response(head(reply) | await reply.whole())


async def _read_generate(request: Request, held: ExitStack) -> Inference:
    return read_generate(*_named(request), await request.state.bodies.read_json(request, held))


async def _generate_stream(request: Request, send: Send) -> None:
    model: Model = request.state.triton
    events = EventStream(request, send)

    async def write(outputs: Outputs, last: bool) -> None:
        await events.write(partial(_event, head(reply) | outputs))

    async with AsyncExitStack() as stack:
        try:
            with ExitStack() as held:
                inference = await _read_generate(request, held)
                stack.enter_context(events)
                reply = await model.start(inference, stack, streams=True)
                del inference  # A long reply must not keep the images alive.
            await events.open()
            await reply.send(write)
        except EngineError as error:
            if not events.opened:
                raise
            request.state.note = type(error).__name__
            await events.write(partial(_event, {"error": str(error)}))
        await events.write(bytes, more=False)


def _event(content: object) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
ROUTES = tuple(
    Route(f"/v2{path}", _Endpoint(handle), methods=methods.split())
    for methods, path, handle in (
        ("GET", "", _server),
        ("GET", "/health/live", _live),
        ("GET", "/health/ready", _ready),
        ("POST", "/repository/index", _index),
        ("POST", "/models/{model:path}/infer", _infer),
        ("POST", "/models/{model:path}/generate", _generate),
        ("POST", "/models/{model:path}/generate_stream", _generate_stream),
        ("GET", "/models/{model:path}/ready", _ready),
        ("GET", "/models/{model:path}/config", _config),
        ("GET", "/models/{model:path}", _metadata),
        ("GET POST", "/{rest:path}", _unknown),
    )
)

"""Serves Triton's HTTP routes under `/v2`, on the event loop."""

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

from engine import Engine, EngineError, InvalidRequestError
from frontends._server.errors import json_response
from frontends._server.events import EventStream
from frontends._server.status import state_message
from frontends._triton.bodies import (
    JSON_LENGTH_HEADER,
    generate_body,
    infer_response,
    read_generate,
    read_infer,
)
from frontends._triton.model import TritonModel
from frontends._triton.reply import OutputValues, TritonReply
from frontends._triton.request import TritonRequest

_Handler = Callable[[Request, Send], Awaitable[Response | None]]


class _Endpoint:
    """Runs a handler as a plain ASGI app, so that it can stream inside its `async with`.

    A handler that returns None has sent its reply.
    """

    def __init__(self, handle: _Handler) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._handle(Request(scope, receive), send)
        if response is not None:
            await response(scope, receive, send)


def format_error(status: int, error: dict[str, Any]) -> object:
    """Return the body of an error for Triton's clients, which expect a plain string."""
    return {"error": error["message"]}


def _model_and_version(request: Request) -> tuple[str, str]:
    """Return the model and the version in the path. A Hugging Face name contains a slash."""
    name, _, version = request.path_params["model"].partition("/versions/")
    return name, version


def _health_response(engine: Engine, healthy: bool) -> Response:
    if healthy:
        return Response()
    return json_response({"error": state_message(engine)}, 503)


async def _server_live(request: Request, send: Send) -> Response:
    engine: Engine = request.state.engine
    return _health_response(engine, healthy=not engine.engine_dead)


async def _server_ready(request: Request, send: Send) -> Response:
    engine: Engine = request.state.engine
    return _health_response(engine, healthy=engine.check_health())


async def _server_metadata(request: Request, send: Send) -> Response:
    return json_response(request.state.triton.server_metadata())


async def _model_ready(request: Request, send: Send) -> Response:
    name, version = _model_and_version(request)
    request.state.triton.check_name(name, version)
    return await _server_ready(request, send)


async def _model_metadata(request: Request, send: Send) -> Response:
    name, version = _model_and_version(request)
    return json_response(request.state.triton.metadata(name, version))


async def _model_config(request: Request, send: Send) -> Response:
    name, version = _model_and_version(request)
    return json_response(request.state.triton.config(name, version))


async def _repository_index(request: Request, send: Send) -> Response:
    body: dict[str, Any] = {}
    if request.headers.get("content-length", "0") != "0":
        with ExitStack() as memory_scope:
            body = await request.state.bodies.read_json(request, memory_scope)
    only_ready = bool(body.get("ready"))
    return json_response(request.state.triton.repository_index(only_ready))


async def _not_served(request: Request, send: Send) -> Response:
    raise HTTPException(404, "this part of Triton's protocol is not served")


async def _infer(request: Request, send: Send) -> Response:
    async with AsyncExitStack() as stack:
        reply, binary_outputs = await _start_infer(request, stack)
        outputs = await reply.read_all()
        return infer_response(reply, outputs, binary_outputs)


async def _start_infer(request: Request, stack: AsyncExitStack) -> tuple[TritonReply, set[str]]:
    """Start an `infer` request, and return its reply and the outputs that it wants in binary.

    This is a function of its own, so that the body is freed once the media has been loaded.
    """
    model: TritonModel = request.state.triton
    if request.headers.get("content-encoding", "identity") != "identity":
        raise InvalidRequestError("compressed bodies are not supported")
    num_json_bytes = _json_length(request)
    name, version = _model_and_version(request)
    with ExitStack() as memory_scope:
        body, binary = await request.state.bodies.read(request, memory_scope, num_json_bytes)
        triton_request, binary_outputs = read_infer(name, version, body, binary)
        reply = await model.start(triton_request, stack, can_stream=False)
        return reply, binary_outputs


def _json_length(request: Request) -> int | None:
    """Return the declared length of the body's JSON, or None if the whole body is JSON."""
    length = request.headers.get(JSON_LENGTH_HEADER)
    if length is None:
        return None
    if not length.isdecimal() or len(length) >= 20:
        raise InvalidRequestError("must be a number of bytes", JSON_LENGTH_HEADER)
    return int(length)


async def _generate(request: Request, send: Send) -> Response:
    model: TritonModel = request.state.triton
    async with AsyncExitStack() as stack:
        with ExitStack() as memory_scope:
            triton_request = await _read_generate(request, memory_scope)
            reply = await model.start(triton_request, stack, can_stream=False)
            del triton_request  # A long reply must not keep the images alive.
        outputs = await reply.read_all()
        return json_response(generate_body(reply, outputs))


async def _read_generate(request: Request, memory_scope: ExitStack) -> TritonRequest:
    name, version = _model_and_version(request)
    body = await request.state.bodies.read_json(request, memory_scope)
    return read_generate(name, version, body)


async def _generate_stream(request: Request, send: Send) -> None:
    model: TritonModel = request.state.triton
    events = EventStream(request, send)

    async def write_response(outputs: OutputValues, is_last: bool) -> None:
        await events.write(partial(_encode_event, generate_body(reply, outputs)))

    async with AsyncExitStack() as stack:
        try:
            with ExitStack() as memory_scope:
                triton_request = await _read_generate(request, memory_scope)
                stack.enter_context(events)
                reply = await model.start(triton_request, stack, can_stream=True)
                del triton_request  # A long reply must not keep the images alive.
            await events.open()
            await reply.relay(write_response)
        except EngineError as error:
            if not events.opened:
                raise  # The error can still have its own HTTP status.
            request.state.note = type(error).__name__
            await events.write(partial(_encode_event, {"error": str(error)}))
        await events.write(lambda: b"", more=False)


def _encode_event(content: object) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def _route(path: str, handle: _Handler, methods: list[str]) -> Route:
    return Route(path, _Endpoint(handle), methods=methods)


# These paths need no API key.
OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
# The order matters, because a `path` parameter also matches slashes.
ROUTES = (
    _route("/v2", _server_metadata, ["GET"]),
    _route("/v2/health/live", _server_live, ["GET"]),
    _route("/v2/health/ready", _server_ready, ["GET"]),
    _route("/v2/repository/index", _repository_index, ["POST"]),
    _route("/v2/models/{model:path}/infer", _infer, ["POST"]),
    _route("/v2/models/{model:path}/generate", _generate, ["POST"]),
    _route("/v2/models/{model:path}/generate_stream", _generate_stream, ["POST"]),
    _route("/v2/models/{model:path}/ready", _model_ready, ["GET"]),
    _route("/v2/models/{model:path}/config", _model_config, ["GET"]),
    _route("/v2/models/{model:path}", _model_metadata, ["GET"]),
    _route("/v2/{rest:path}", _not_served, ["GET", "POST"]),
)

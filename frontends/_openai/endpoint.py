"""Runs a job for an HTTP request, and sends the reply whole or as events."""

import secrets
from collections.abc import Awaitable
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import anyio
import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine import Engine, EngineError, Output
from frontends._openai.fields import own_id
from frontends._openai.writer import Reader, Writer
from frontends._server.choices import Choices
from frontends._server.errors import json_response
from frontends._server.exchange import EVENT_HEADERS

_SMALL_BODY = 1 << 15  # bytes that cost the loop less to read than a trip to a thread does


class Endpoint:
    """A bare ASGI app, so that one `async with` spans the request and its streamed reply."""

    def __init__(self, read: Reader) -> None:
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        async with AsyncExitStack() as stack:
            choices, writer = await self._start(request, stack)
            if choices.streamed:
                await _send_events(request, choices, writer, send)
            else:
                await (await _whole(request, choices, writer))(scope, receive, send)

    async def _start(self, request: Request, stack: AsyncExitStack) -> tuple[Choices, Writer]:
        """Starting loads the media, so the body can go when this returns."""
        engine: Engine = request.state.engine
        state, timeout = request.state, engine.settings.request_timeout
        deadline = timeout and anyio.current_time() + timeout
        with ExitStack() as held:
            body = await state.bodies.read_json(request, held)
            if (own := own_id(body)) and not state.named:
                state.request_id = own
            read = partial(self._read, engine, body, state.request_id)
            size = request.headers.get("content-length", "")
            small = size.isdecimal() and int(size[:20]) < _SMALL_BODY
            # With references, even a short schema can take long to read.
            quick = small and not (body.get("tools") or body.get("functions"))
            job, writer = read() if quick else await anyio.to_thread.run_sync(read)
            unique = f"{state.request_id}.{secrets.token_hex(6)}"  # callers use an id twice
            return await job.start(engine, stack, unique, deadline), writer


async def _whole(request: Request, choices: Choices, writer: Writer) -> Response:
    outputs = await choices.read_all()

    def write() -> Response:
        return json_response(writer.whole(outputs))

    long = any(output.logprobs for output in outputs)  # up to 21 objects for each token
    response = await anyio.to_thread.run_sync(write) if long else write()
    _note(request, writer)
    return response


async def _send_events(request: Request, choices: Choices, writer: Writer, send: Send) -> None:
    async def write(data: bytes, more: bool = True) -> None:
        if data:
            await send({"type": "http.response.body", "body": data, "more_body": more})

    def add(index: int, output: Output) -> Awaitable[None]:
        return write(writer.add(index, output))

    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    await write(writer.begin())
    try:
        await choices.relay(add)
    except EngineError as error:
        request.state.note = type(error).__name__
        await write(writer.fail(error), more=False)
    else:
        await write(writer.end(), more=False)
    finally:  # also after a disconnect
        if not hasattr(request.state, "note"):
            _note(request, writer)


def _note(request: Request, writer: Writer) -> None:
    usage = writer.usage
    request.state.note = (
        f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} reply={usage.completion_tokens}"
    )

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
from frontends._openai.fields import Json, own_id
from frontends._openai.writer import Reader, Writer
from frontends._server.choices import Choices, Job
from frontends._server.errors import json_response
from frontends._server.events import EventStream

_SMALL_BODY = 1 << 15  # bytes that cost the loop less to read than a trip to a thread does


class Endpoint:
    """A bare ASGI app, so that one `async with` spans the request and its streamed reply."""

    def __init__(self, read: Reader) -> None:
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        engine: Engine = request.state.engine
        timeout = engine.settings.request_timeout
        deadline = timeout and anyio.current_time() + timeout
        events = None
        async with AsyncExitStack() as stack:
            with ExitStack() as held:  # Starting loads the media, so the body can then go.
                job, writer = await self._read_request(request, held)
                if job.streamed:
                    events = stack.enter_context(
                        EventStream(request, send, writer.begin, writer.ping)
                    )
                unique = f"{request.state.request_id}.{secrets.token_hex(6)}"  # callers reuse ids
                try:
                    choices = await job.start(engine, stack, unique, deadline)
                except EngineError as error:
                    if events is None or not events.opened:
                        raise
                    await _fail(request, writer, events, error)
                    return
                finally:
                    del job
            if events:
                await _send_events(request, choices, writer, events)
            else:
                await (await _whole(request, choices, writer))(scope, receive, send)

    async def _read_request(self, request: Request, held: ExitStack) -> tuple[Job, Writer]:
        state = request.state
        body = await state.bodies.read_json(request, held)
        if (own := own_id(body)) and not state.named:
            state.request_id = own
        read = partial(self._read, state.engine, body, state.request_id)
        size = request.headers.get("content-length", "")
        small = size.isdecimal() and int(size[:20]) < _SMALL_BODY
        # With references, even a short schema can take long to read.
        if small and not _has_schemas(body):
            return read()
        return await anyio.to_thread.run_sync(read)


def _has_schemas(body: Json) -> bool:
    """Return whether the body has tools, which the items of a response's input may bring too."""
    items = body.get("input")
    if isinstance(items, list) and any(isinstance(i, dict) and i.get("tools") for i in items):
        return True
    return bool(body.get("tools") or body.get("functions"))


async def _whole(request: Request, choices: Choices, writer: Writer) -> Response:
    outputs = await choices.read_all()

    def write() -> Response:
        return json_response(writer.whole(outputs))

    # These have up to 21 objects for each token.
    long = any(output.logprobs or output.prompt_logprobs for output in outputs)
    response = await anyio.to_thread.run_sync(write) if long else write()
    _note(request, writer)
    return response


async def _send_events(
    request: Request, choices: Choices, writer: Writer, events: EventStream
) -> None:
    async def add_slowly(index: int, output: Output) -> None:
        data = await anyio.to_thread.run_sync(writer.add, index, output)
        await events.write(lambda: data)

    def add(index: int, output: Output) -> Awaitable[None]:
        if output.prompt_logprobs:
            return add_slowly(index, output)
        return events.write(partial(writer.add, index, output))

    await events.open()
    try:
        await choices.relay(add)
    except EngineError as error:
        await _fail(request, writer, events, error)
    else:
        await events.write(writer.end, more=False)
    finally:  # also after a disconnect
        if not hasattr(request.state, "note"):
            _note(request, writer)


async def _fail(request: Request, writer: Writer, events: EventStream, error: EngineError) -> None:
    request.state.note = type(error).__name__
    await events.write(partial(writer.fail, error), more=False)


def _note(request: Request, writer: Writer) -> None:
    usage = writer.usage
    request.state.note = (
        f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} reply={usage.completion_tokens}"
    )

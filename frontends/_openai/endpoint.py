"""Runs a job for an HTTP request, and sends the reply whole or as server-sent events.

It runs on the event loop, and hands a large body or a large output to a worker thread.
"""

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
from frontends._openai.fields import Json, adopt_request_id
from frontends._openai.writer import Reader, Writer
from frontends._server.choices import Choices, Job
from frontends._server.errors import json_response
from frontends._server.events import EventStream

# A smaller body costs the event loop less to read than a trip to a thread does.
_SMALL_BODY_BYTES = 1 << 15


class Endpoint:
    """The handler of a route that generates.

    It is a bare ASGI app, so that one `async with` spans the request and its streamed reply.
    Leaving that block, as a disconnect does, aborts the choices that still run.
    """

    def __init__(self, read: Reader) -> None:
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        engine: Engine = request.state.engine
        timeout = engine.settings.request_timeout
        deadline = anyio.current_time() + timeout if timeout else None
        events = None
        async with AsyncExitStack() as reply_stack:
            # Starting the job loads its media, so the body's memory is released after that.
            with ExitStack() as body_stack:
                job, writer = await self._read_request(request, body_stack)
                if job.streamed:
                    events = EventStream(request, send, writer.begin, writer.ping)
                    reply_stack.enter_context(events)
                # Callers reuse ids, but the engine needs unique ones.
                unique_id = f"{request.state.request_id}.{secrets.token_hex(6)}"
                try:
                    choices = await job.start(engine, reply_stack, unique_id, deadline)
                except EngineError as error:
                    if events is None or not events.opened:
                        raise
                    # A ping has sent the status already, so the error must be an event.
                    await _send_failure(request, writer, events, error)
                    return
                finally:
                    del job  # It refers to the prompt's media.
            if events:
                await _send_events(request, choices, writer, events)
            else:
                response = await _whole_response(request, choices, writer)
                await response(scope, receive, send)

    async def _read_request(self, request: Request, body_stack: ExitStack) -> tuple[Job, Writer]:
        state = request.state
        body = await state.bodies.read_json(request, body_stack)
        adopt_request_id(state, body)
        content_length = request.headers.get("content-length", "")
        is_small = content_length.isdecimal() and int(content_length[:20]) < _SMALL_BODY_BYTES
        # With references, even a short schema can take long to read.
        if is_small and not _has_tools(body) and not _has_history(body):
            return self._read(state.engine, body, state.request_id)
        return await anyio.to_thread.run_sync(self._read, state.engine, body, state.request_id)


def _has_tools(body: Json) -> bool:
    """Return whether the body has tools, which a response's items or a turn may bring too."""
    if body.get("tools") or body.get("functions"):
        return True
    if any(item.get("tools") for item in _objects_in(body.get("input"))):
        return True
    for turn in _objects_in(body.get("messages")):
        if any(block.get("tool") for block in _objects_in(turn.get("content"))):
            return True
    return False


def _has_history(body: Json) -> bool:
    """Return whether the body names stored items, which may be many however small it is."""
    references = (item for item in _objects_in(body.get("input")) if "role" not in item)
    return bool(body.get("previous_response_id")) or any(references)


def _objects_in(value: object) -> list[Json]:
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


async def _whole_response(request: Request, choices: Choices, writer: Writer) -> Response:
    """Wait for every choice to finish, and return the reply."""
    outputs = await choices.read_all()

    def write() -> Response:
        return json_response(writer.whole(outputs))

    # Log-probabilities have up to 21 objects for each token, which is too much for the event loop.
    if any(output.logprobs or output.prompt_logprobs for output in outputs):
        response = await anyio.to_thread.run_sync(write)
    else:
        response = write()
    _note_usage(request, writer)
    return response


async def _send_events(
    request: Request, choices: Choices, writer: Writer, events: EventStream
) -> None:
    """Send the choices' outputs as they come, and then end the reply."""

    async def send_large_output(index: int, output: Output) -> None:
        data = await anyio.to_thread.run_sync(writer.add, index, output)
        await events.write(lambda: data)

    def send_output(index: int, output: Output) -> Awaitable[None]:
        if output.prompt_logprobs:
            return send_large_output(index, output)
        return events.write(partial(writer.add, index, output))

    await events.open()
    try:
        await choices.relay(send_output)
    except EngineError as error:
        await _send_failure(request, writer, events, error)
    else:
        await events.write(writer.end, more=False)
    finally:
        # The usage is logged after a disconnect too, but a failure has left its own note.
        if not hasattr(request.state, "note"):
            _note_usage(request, writer)


async def _send_failure(
    request: Request, writer: Writer, events: EventStream, error: EngineError
) -> None:
    request.state.note = type(error).__name__
    await events.write(partial(writer.fail, error), more=False)


def _note_usage(request: Request, writer: Writer) -> None:
    """Leave the token counts for the request's line in the log."""
    usage = writer.usage
    request.state.note = (
        f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} reply={usage.completion_tokens}"
    )

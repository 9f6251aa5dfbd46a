"""`/v1/chat/completions`, whole and streamed."""

import time
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine import Engine, EngineError, InvalidRequestError, Logprob, Output, Stream, Usage
from frontends._errors import describe, json_response
from frontends._openai.fields import ChatRequest, read_fields
from frontends._openai.models import served_name

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class ChatCompletions:
    """A bare ASGI app, so that one `async with` spans the request and its streamed reply."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        async with AsyncExitStack() as stack:
            with ExitStack() as body:  # entering loads the media, and then the body can go
                chat, stream = await _read(request, body)
                await stack.enter_async_context(stream)
            head = {
                "id": f"chatcmpl-{stream.request_id}",
                "object": "chat.completion.chunk" if chat.stream else "chat.completion",
                "created": int(time.time()),
                "model": served_name(request.state.engine),
            }
            if chat.stream:
                await _send_events(request, chat, head, stream, send)
            else:
                await (await _whole(request, head, stream))(scope, receive, send)


async def _read(request: Request, held: ExitStack) -> tuple[ChatRequest, Stream]:
    engine: Engine = request.state.engine
    started = anyio.current_time()
    body = await request.state.bodies.read_json(request, held)
    chat, params = read_fields(body)
    served_name(engine, chat.model)
    if not isinstance(body.get("messages"), list):
        raise InvalidRequestError("must be a list of messages", "messages")
    timeout = engine.settings.request_timeout
    return chat, engine.stream(
        body["messages"],
        params,
        request_id=request.state.request_id,
        timeout=timeout and max(timeout - (anyio.current_time() - started), 1e-3),
        cache_salt=chat.cache_salt,
        mm_processor_kwargs=chat.mm_processor_kwargs,
        media_io_kwargs=chat.media_io_kwargs,
    )


async def _whole(request: Request, head: dict[str, Any], stream: Stream) -> Response:
    output = await stream.read_all()
    _note(request, output.usage)
    message = {"role": "assistant", "content": output.text}
    choices = [_choice(output, message=message)]
    return json_response({**head, "choices": choices, "usage": _usage(output.usage)})


async def _send_events(
    request: Request, chat: ChatRequest, head: dict[str, Any], stream: Stream, send: Send
) -> None:
    async def event(content: object) -> None:
        data = b"data: " + msgspec.json.encode(content) + b"\n\n"
        await send({"type": "http.response.body", "body": data, "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    role = {"role": "assistant"}  # with the first token, so that no client takes it for one
    try:
        async for output in stream:
            _note(request, output.usage)
            await event(
                {**head, "choices": [_choice(output, delta=role | {"content": output.text})]}
            )
            role = {}
        if chat.stream_options.include_usage:
            await event({**head, "choices": [], "usage": _usage(output.usage)})
    except EngineError as error:
        request.state.note = type(error).__name__
        await event(describe(error)[1])
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _note(request: Request, usage: Usage) -> None:
    request.state.note = (
        f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} reply={usage.completion_tokens}"
    )


def _choice(output: Output, **content: object) -> dict[str, Any]:
    logprobs = output.logprobs and {
        "content": [
            _logprob(token) | {"top_logprobs": [_logprob(other) for other in token.top]}
            for token in output.logprobs
        ]
    }
    return {"index": 0, **content, "logprobs": logprobs, "finish_reason": output.finish_reason}


def _logprob(token: Logprob) -> dict[str, Any]:
    return {"token": token.token, "logprob": max(token.logprob, -9999), "bytes": list(token.bytes)}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }

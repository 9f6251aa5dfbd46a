"""An ASGI app that only streams events, to measure what hypercorn itself spends on one.

The `host` suite serves it from a process of its own.
"""

import json

import anyio.lowlevel
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

_CHUNK_FIELDS = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 0}
_CHOICE = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}


def _event(content: object, *, more_body: bool) -> dict[str, object]:
    body = f"data: {json.dumps(content)}\n\n".encode()
    return {"type": "http.response.body", "body": body, "more_body": more_body}


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    """Answer any request with an event for each of its `max_tokens`, and then the usage."""
    if scope["type"] != "http":
        return
    body = await Request(scope, receive).body()
    num_tokens = json.loads(body or "{}").get("max_tokens", 0)
    await send({"type": "http.response.start", "status": 200})
    token_event = _event(_CHUNK_FIELDS | {"choices": [_CHOICE]}, more_body=True)
    for _ in range(num_tokens):
        await send(token_event)
        await anyio.lowlevel.checkpoint()
    await send(_event({"usage": {"completion_tokens": num_tokens}}, more_body=False))

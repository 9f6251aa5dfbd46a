"""An ASGI app that does nothing but stream events: what hypercorn itself spends on one."""

import json

import anyio.lowlevel
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

_HEAD = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 0}
_CHOICE = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}


def _event(content: object) -> dict[str, object]:
    body = f"data: {json.dumps(content)}\n\n".encode()
    return {"type": "http.response.body", "body": body, "more_body": True}


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        return
    tokens = json.loads(await Request(scope, receive).body() or "{}").get("max_tokens", 0)
    await send({"type": "http.response.start", "status": 200})
    token = _event(_HEAD | {"choices": [_CHOICE]})
    for _ in range(tokens):
        await send(token)
        await anyio.lowlevel.checkpoint()
    await send(_event({"usage": {"completion_tokens": tokens}}) | {"more_body": False})

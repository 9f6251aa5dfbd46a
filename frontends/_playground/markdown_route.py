"""Serves `POST /playground/markdown`, which parses an answer for the page.

The handler runs on the event loop. Texts are parsed in a worker thread, one at a time.
"""

import time
from contextlib import ExitStack

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar
from starlette.requests import Request
from starlette.responses import Response

from frontends._playground.markdown import parse_blocks
from frontends._server.errors import json_response, typed

PATH = "/playground/markdown"

_limiter: RunVar[anyio.CapacityLimiter] = RunVar("markdown_limiter")


async def markdown(request: Request) -> Response:
    """Answer with the blocks of the body's `text`, and the CPU time that they took."""
    with ExitStack() as body_stack:
        body = await request.state.bodies.read_json(request, body_stack)
        text = typed(body.get("text"), str, "text")
        response = await anyio.to_thread.run_sync(_parse, text, limiter=_thread_limiter())
    request.state.is_routine = True  # One answer makes hundreds of these requests.
    return response


def _thread_limiter() -> anyio.CapacityLimiter:
    """Return this event loop's limiter. A second thread would only compete for the GIL."""
    limiter = _limiter.get(None)
    if limiter is None:
        limiter = anyio.CapacityLimiter(1)
        _limiter.set(limiter)
    return limiter


def _parse(text: str) -> Response:
    start_time = time.thread_time()
    blocks = parse_blocks(text)
    return json_response({"blocks": blocks, "seconds": time.thread_time() - start_time})

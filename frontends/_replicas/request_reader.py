"""Reads a request in the parent, and finds in it what decides where it may go.

The body is read on the event loop, and a large one is parsed in a worker thread. The parent refuses
only a body that is too large or too slow. Any other fault is for a replica to name.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import anyio.to_thread
import msgspec
from starlette.requests import Request

from engine import InvalidRequestError, OverloadedError, Settings, TooLargeError
from frontends._openai.conversation import is_reference
from frontends._replicas.call import HttpRequest
from frontends._replicas.fingerprint import ContentHash, fingerprint
from frontends._server.auth import current_tenant
from frontends._server.body import (
    REQUEST_OVERHEAD_BYTES,
    check_declared_size,
    check_size,
    decode_json,
    receive_chunks,
)
from frontends._server.exchange import ARRIVAL_HEADER, route_path
from frontends._server.json_meter import JsonMeter
from frontends._triton.bodies import JSON_LENGTH_HEADER, read_generate, read_infer

# A body up to this size is parsed on the event loop, as even the worst one takes milliseconds.
_MAX_INLINE_BYTES = 1 << 19
_MAX_STOP_BYTES = 1 << 16
_CONVERSATION_PATHS = ("/v1/responses", "/v1/responses/input_tokens")


class RoutingHints(msgspec.Struct, frozen=True, kw_only=True):
    """What a request says about the replica that should get it."""

    hashes: Sequence[ContentHash] = ()
    stored_ids: Sequence[str] = ()  # These name responses and items that one replica has stored.
    is_stop: bool = False  # Triton's `stop` cancels a request that any replica may be running.


async def read_request(
    request: Request, set_reserved_bytes: Callable[[int], None]
) -> tuple[HttpRequest, RoutingHints]:
    """Return the request as a replica is to get it, and its hints. Its bytes stay reserved."""
    settings: Settings = request.state.settings
    chunks: list[bytes] = []
    num_bytes = 0

    async def add_chunk(chunk: bytes) -> None:
        nonlocal num_bytes
        num_bytes += len(chunk)
        check_size(num_bytes, settings)
        set_reserved_bytes(REQUEST_OVERHEAD_BYTES + num_bytes)
        if chunk:
            _append(chunks, chunk)

    try:
        check_declared_size(request, settings)
        await receive_chunks(request, settings, add_chunk)
        hints = RoutingHints()
        if "response_id" in request.path_params:
            hints = RoutingHints(stored_ids=[request.path_params["response_id"]])
        elif num_bytes > _MAX_INLINE_BYTES:
            try:
                hints = await _find_hints_in_thread(request, chunks, set_reserved_bytes)
            except (OverloadedError, TooLargeError):
                # Other requests can go by load alone, but this one may name a stored response.
                if route_path(request.scope) in _CONVERSATION_PATHS:
                    raise
        elif chunks:
            hints = _find_hints(request, chunks)
    except BaseException:
        chunks.clear()  # An error's traceback would keep them alive after their reservation.
        raise

    target = request.scope["raw_path"]
    if request.scope["query_string"]:
        target += b"?" + request.scope["query_string"]
    headers = [header for header in request.scope["headers"] if header[0] != ARRIVAL_HEADER]
    headers.append((ARRIVAL_HEADER, b"%f" % request.state.arrived_at))
    return HttpRequest(request.method, target, headers, chunks), hints


def _append(chunks: list[bytes], chunk: bytes) -> None:
    """Add a chunk. Small ones are joined, as each object takes memory that is not reserved."""
    if chunks and len(chunks[-1]) < 4096:
        chunks[-1] += chunk
    else:
        chunks.append(chunk)


async def _find_hints_in_thread(
    request: Request, chunks: Sequence[bytes], set_reserved_bytes: Callable[[int], None]
) -> RoutingHints:
    parsed_bytes = await anyio.to_thread.run_sync(_parsed_bytes, chunks, request.state.settings)
    if parsed_bytes is None:
        return RoutingHints()
    num_bytes = sum(map(len, chunks))
    # Beside the parsed body, there is its joined text, and later a copy of one of its strings.
    set_reserved_bytes(REQUEST_OVERHEAD_BYTES + 2 * num_bytes + parsed_bytes)
    hints = await anyio.to_thread.run_sync(_find_hints, request, chunks)
    set_reserved_bytes(REQUEST_OVERHEAD_BYTES + num_bytes)
    return hints


def _parsed_bytes(chunks: Sequence[bytes], settings: Settings) -> int | None:
    """Return the memory that the body would take once parsed, or None if it is over a limit."""
    meter = JsonMeter()
    try:
        for chunk in chunks:
            meter.feed(chunk)
            meter.check(settings)
    except InvalidRequestError:
        return None
    return meter.parsed_bytes


def _find_hints(request: Request, chunks: Sequence[bytes]) -> RoutingHints:
    text = bytearray().join(chunks)
    is_small = len(text) <= _MAX_STOP_BYTES
    binary = b""
    json_length = request.headers.get(JSON_LENGTH_HEADER, "")
    if json_length.isdecimal():
        num_json_bytes = int(json_length[:18])
        binary = bytes(text[num_json_bytes : num_json_bytes + _MAX_STOP_BYTES])
        del text[num_json_bytes:]
    try:
        body = decode_json(text)
        text.clear()
        hashes = fingerprint(body, current_tenant.get())
    except (InvalidRequestError, RecursionError):
        return RoutingHints()
    path = route_path(request.scope)
    if path in _CONVERSATION_PATHS:
        return RoutingHints(hashes=hashes, stored_ids=_stored_ids(body))
    if path.startswith("/v2/models/") and is_small:
        return RoutingHints(hashes=hashes, is_stop=_is_stop(path, body, memoryview(binary)))
    return RoutingHints(hashes=hashes)


def _stored_ids(body: Mapping[str, Any]) -> list[str]:
    ids = [body.get("previous_response_id")]
    items = body.get("input")
    if isinstance(items, list):
        ids += [item.get("id") for item in items if isinstance(item, dict) and is_reference(item)]
    return [stored_id for stored_id in ids if stored_id and isinstance(stored_id, str)]


def _is_stop(path: str, body: Mapping[str, Any], binary: memoryview) -> bool:
    with suppress(InvalidRequestError):
        if path.endswith("/infer"):
            request, _ = read_infer("", "", body, binary)
        else:
            request = read_generate("", "", body)
        return bool(request.scalar("stop"))
    return False

"""Errors as HTTP replies, in OpenAI's shape."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

import engine


class UnknownModelError(engine.InvalidRequestError):
    pass


class StoppedError(engine.InvalidRequestError):
    """Triton's answer to a request with `stop`, and to a whole request that it cancels."""

    def __init__(self) -> None:
        super().__init__("Request cancelled by client")


_KINDS = (
    (UnknownModelError, 404, "model_not_found"),
    (engine.TooLargeError, 413, "too_large"),
    (engine.InvalidRequestError, 400, None),
    (engine.DeadlineError, 408, "timeout"),
    (engine.OverloadedError, 429, "overloaded"),
    (engine.UnavailableError, 503, "unavailable"),
    (engine.EngineError, 500, None),
)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. Of an unforeseen error, nothing is shown."""
    status, code, message = 500, None, "internal error"
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    for kind, its_status, its_code in _KINDS:
        if isinstance(error, kind):
            status, code, message = its_status, its_code, str(error)
            break
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    body = {
        "message": message,
        "type": "server_error" if status >= 500 else kinds.get(status, "invalid_request_error"),
        "param": getattr(error, "param", None),
        "code": code,
    }
    return status, {"error": body}


async def error_response(request: Request, error: Exception, brief: bool = False) -> Response:
    """`brief` gives Triton's shape, which holds only the message."""
    status, body = describe(error)
    body = {"error": body["error"]["message"]} if brief else body
    request.state.note = type(error).__name__  # the message may quote the caller's input
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_response(body, status, {"retry-after": "1"} if status in (429, 503) else headers)


def typed(value: object, expected: Any, param: str = "") -> Any:
    """`value` as the type `expected`, or an error that names the place below `param`."""
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        where = param + path.rstrip("`")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", message):
            message, where = "this field is required", f"{where}.{missing[1]}"
        raise engine.InvalidRequestError(message[:300], where.lstrip(".")[:100] or None) from None


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error name its field as the caller wrote it."""
    try:
        yield
    except engine.InvalidRequestError as error:
        param = error.param or ""
        if (name := callers_name(param, names)) == param:
            raise
        message = str(error).removeprefix(f"{param}: ")
        raise type(error)(message, name) from None


def callers_name(param: str, names: Mapping[str, str]) -> str:
    """The longest start that fits wins."""
    known = max(filter(param.startswith, names), key=len, default=None)
    return names[known] + param.removeprefix(known) if known else param


HANDLERS = MappingProxyType(
    dict.fromkeys((engine.EngineError, HTTPException, Exception), error_response)
)

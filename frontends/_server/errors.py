"""Turns errors into HTTP replies and log lines, and names their fields as the caller does.

A reply has OpenAI's format unless the route's protocol has its own. Nothing here keeps state, so
any thread may call it.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

import engine

# This builds a protocol's error body from the HTTP status and OpenAI's `error` object.
ErrorFormatter = Callable[[int, dict[str, Any]], object]


class UnknownModelError(engine.InvalidRequestError):
    """The request names a model that this server does not serve."""


class NotFoundError(engine.InvalidRequestError):
    """The request names a response, an item or a file that is not stored."""


class DiskFullError(engine.EngineError):
    """The disk has no space for an upload."""


class StoppedError(engine.InvalidRequestError):
    """This is Triton's answer to a `stop` request, and to an unstreamed one that it cancels."""

    def __init__(self) -> None:
        super().__init__("Request cancelled by client")


# Each row has an error class, its HTTP status and OpenAI's `code`. The first match wins.
_HTTP_ERRORS = (
    (UnknownModelError, 404, "model_not_found"),
    (NotFoundError, 404, "not_found"),
    (DiskFullError, 507, "insufficient_storage"),
    (engine.TooLargeError, 413, "too_large"),
    (engine.ContextLengthError, 400, "context_length_exceeded"),
    (engine.InvalidRequestError, 400, None),
    (engine.DeadlineError, 408, "timeout"),
    (engine.OverloadedError, 429, "overloaded"),
    (engine.UnavailableError, 503, "unavailable"),
    (engine.EngineError, 500, None),
)
# A message shows a caller's input only in quotes, as a host or a scheme, or after a colon.
_CALLER_INPUT = re.compile(
    r"""(?<!\w)b?(['"])(?:\\.|(?!\1).)*(?:\1|$)"""
    r"""|(?<=the host )\S+|(?<=download from )\S*(?=: )|\S+(?=://)|(?<=: ).*""",
    re.DOTALL,
)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Return a response whose body is `content` as JSON."""
    body = msgspec.json.encode(content)
    return Response(body, status_code=status, headers=headers, media_type="application/json")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the error's HTTP status and OpenAI's body. An unexpected error's text is hidden."""
    status, code, message = _classify(error)
    details = {
        "message": message,
        "type": _openai_error_type(status),
        "param": getattr(error, "param", None),
        "code": code,
    }
    return status, {"error": details}


def _classify(error: Exception) -> tuple[int, str | None, str]:
    """Return the error's HTTP status, OpenAI's `code`, and the message that the caller may see."""
    for error_class, status, code in _HTTP_ERRORS:
        if isinstance(error, error_class):
            return status, code, str(error)
    if isinstance(error, HTTPException):
        return error.status_code, None, error.detail
    return 500, None, "internal error"


def _openai_error_type(status: int) -> str:
    if status >= 500:
        return "server_error"
    if status == 401:
        return "authentication_error"
    if status == 429:
        return "rate_limit_error"
    return "invalid_request_error"


def redact_for_log(error: Exception, message: str) -> str:
    """Return the error's class, its field and the cause in `message`, without the caller's data."""
    param = ""
    if isinstance(error, engine.InvalidRequestError):
        param = error.param or ""
        message = error.message
    cause = message[:300]
    # All that follows a colon is redacted, so "page 3: ..." gets a comma to keep its cause.
    cause = re.sub(r"^((?:page|frame) \d+):", r"\1,", cause)
    cause = _CALLER_INPUT.sub("...", cause)
    first_line = cause.partition("\n")[0]

    # The name of an unknown field can be any text, so only its harmless start is logged.
    field_match = re.match(r"[\w.\[\]-]{0,80}", param, re.ASCII)
    assert field_match is not None  # The pattern also matches the empty string.
    parts = [type(error).__name__, field_match[0], first_line]
    return ": ".join(part for part in parts if part)


async def error_response(request: Request, error: Exception) -> Response:
    """Return the reply to an error in the route's format, and note the error for the log line."""
    status, body = describe(error)
    details = body["error"]
    request.state.note = redact_for_log(error, details["message"])

    headers: Mapping[str, str] | None = None
    if status in (429, 503):
        headers = {"retry-after": "1"}
    elif isinstance(error, HTTPException):
        headers = error.headers

    format_error: ErrorFormatter | None = request.state.error_formatter
    content = body if format_error is None else format_error(status, details)
    return json_response(content, status, headers)


def typed(value: object, expected: Any, param: str = "") -> Any:
    """Return `value` as the type `expected`, or raise an error that names its place in `param`."""
    try:
        return engine.checked(value, expected, param)
    except engine.InvalidRequestError as error:
        message = error.message
        where = error.param or ""
        missing = re.fullmatch(r"Object missing required field `(\w+)`", message)
        if missing:
            message = "this field is required"
            where += f".{missing[1]}"
        raise engine.InvalidRequestError(message, where.lstrip(".")[:100] or None) from None


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error name its field as the caller wrote it."""
    try:
        yield
    except engine.InvalidRequestError as error:
        param = error.param or ""
        name = callers_name(param, names)
        if name == param:
            raise
        raise error.with_param(name) from None


def callers_name(param: str, names: Mapping[str, str]) -> str:
    """Return the field's name with its longest start that is in `names` replaced."""
    for length in range(len(param), 0, -1):
        if param[:length] in names:
            return names[param[:length]] + param[length:]
    return param


EXCEPTION_HANDLERS = MappingProxyType(
    dict.fromkeys((engine.EngineError, HTTPException, Exception), error_response)
)

"""Errors as HTTP replies, in OpenAI's shape unless the route's protocol has its own."""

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

# Makes a protocol's body of an error, from the status and the object that `describe` calls `error`.
Wording = Callable[[int, dict[str, Any]], object]


class UnknownModelError(engine.InvalidRequestError):
    pass


class StoppedError(engine.InvalidRequestError):
    """Triton's answer to a request with `stop`, and to a whole request that it cancels."""

    def __init__(self) -> None:
        super().__init__("Request cancelled by client")


_KINDS = (
    (UnknownModelError, 404, "model_not_found"),
    (engine.TooLargeError, 413, "too_large"),
    (engine.ContextLengthError, 400, "context_length_exceeded"),
    (engine.InvalidRequestError, 400, None),
    (engine.DeadlineError, 408, "timeout"),
    (engine.OverloadedError, 429, "overloaded"),
    (engine.UnavailableError, 503, "unavailable"),
    (engine.EngineError, 500, None),
)
# A message shows a caller's input only in quotes, as a host or a scheme, or after a colon.
_INPUT = re.compile(
    r"""(?<!\w)b?(['"])(?:\\.|(?!\1).)*(?:\1|$)"""
    r"""|(?<=the host )\S+|(?<=download from )\S*(?=: )|\S+(?=://)|(?<=: ).*""",
    re.DOTALL,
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


def for_log(error: Exception, message: str) -> str:
    """The field and the cause in an error's `message`, without what the caller sent."""
    param = getattr(error, "param", None) or ""
    message = re.sub(r"^((?:page|frame) \d+):", r"\1,", message.removeprefix(f"{param}: ")[:300])
    cause = _INPUT.sub("...", message).partition("\n")[0]
    field = re.match(r"[\w.\[\]-]{0,80}", param, re.ASCII)  # an unknown one is any text
    return ": ".join(filter(None, [type(error).__name__, field and field[0], cause]))


async def error_response(request: Request, error: Exception) -> Response:
    status, body = describe(error)
    request.state.note = for_log(error, body["error"]["message"])
    if wording := request.state.wording:
        body = wording(status, body["error"])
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
    """Return the field's name with its longest start that is in `names` replaced."""
    for length in range(len(param), 0, -1):
        if param[:length] in names:
            return names[param[:length]] + param[length:]
    return param


HANDLERS = MappingProxyType(
    dict.fromkeys((engine.EngineError, HTTPException, Exception), error_response)
)

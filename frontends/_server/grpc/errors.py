"""Turns errors into gRPC statuses, on the event loop."""

import logging
from typing import NamedTuple

from grpc import StatusCode

import engine
from frontends._server.errors import StoppedError, UnknownModelError

# The message travels in a header, whose size clients limit.
_MAX_MESSAGE_CHARACTERS = 600
# The first match wins.
_STATUS_CODES = (
    (StoppedError, StatusCode.CANCELLED),
    (UnknownModelError, StatusCode.NOT_FOUND),
    (engine.InvalidRequestError, StatusCode.INVALID_ARGUMENT),
    (engine.DeadlineError, StatusCode.DEADLINE_EXCEEDED),
    (engine.OverloadedError, StatusCode.RESOURCE_EXHAUSTED),
    (engine.UnavailableError, StatusCode.UNAVAILABLE),
    (engine.EngineError, StatusCode.INTERNAL),
)

log = logging.getLogger("foveal")


class GrpcStatus(NamedTuple):
    """Tells the client how its call ended."""

    code: StatusCode
    message: str = ""


class Refusal(Exception):
    """Ends a call with a status that no engine error stands for."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def status_of(error: Exception) -> GrpcStatus:
    """Return the status for an error. An unexpected error is logged, and its text is hidden."""
    code = _status_code(error)
    if code is None:
        log.error("A gRPC call failed", exc_info=error)
        return GrpcStatus(StatusCode.INTERNAL, "internal error")
    return GrpcStatus(code, str(error)[:_MAX_MESSAGE_CHARACTERS])


def _status_code(error: Exception) -> StatusCode | None:
    if isinstance(error, Refusal):
        return error.code
    for error_class, code in _STATUS_CODES:
        if isinstance(error, error_class):
            return code
    return None

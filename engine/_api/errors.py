"""Every way a call can fail. Each frontend maps these kinds onto its own protocol."""

import re
from typing import Any

import msgspec


class EngineError(Exception):
    """The base of all engine errors. Raised as itself, one request failed inside the engine."""


class StartupError(EngineError, ValueError):
    """A setting is wrong or the model cannot be loaded."""


class InvalidRequestError(EngineError, ValueError):
    """The caller's mistake. `param` names the field or content part, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param


class TooLargeError(InvalidRequestError):
    """An input has more bytes than its limit."""


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt and `max_tokens`, do not fit the model's context."""


class OverloadedError(EngineError):
    """The engine holds as much work as it admits. Try again later."""


class DeadlineError(EngineError, TimeoutError):
    """The request ran past its timeout."""


class UnavailableError(EngineError):
    """The engine is not running, or is shutting down."""


class EngineDeadError(UnavailableError):
    """A fatal error stopped the engine for good. It is the `__cause__`."""


def summarise(error: BaseException) -> str:
    """`Type: first line`, cut at 200 characters."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}"[:200]


def checked(value: object, expected: Any, param: str) -> Any:
    """A caller's value as the type `expected`, or an error that names the field."""
    try:
        return msgspec.convert(value, expected)
    except (msgspec.ValidationError, UnicodeError) as error:
        found = re.fullmatch(r"(.*) - at `\$(.*)`", str(error), re.DOTALL)
        message, path = found.groups() if found else (str(error), "")
        raise InvalidRequestError(message[:300], param + path) from None

"""Every way that a call can fail, on any thread. Each frontend maps them onto its protocol."""

import re
from typing import Any, Self

import msgspec


class EngineError(Exception):
    """The base of all engine errors. Raised as itself, one request failed inside the engine."""


class StartupError(EngineError, ValueError):
    """A setting is wrong or the model cannot be loaded."""


class InvalidRequestError(EngineError, ValueError):
    """The caller has made a mistake.

    `param` names the field or content part, where there is one. `message` says what is wrong with
    it, and the error's text is both together.
    """

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.message = message
        self.param = param

    def with_param(self, param: str | None) -> Self:
        """Return an error of the same kind and message that names another field."""
        return type(self)(self.message, param)


class TooLargeError(InvalidRequestError):
    """An input has more bytes than its limit."""


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt and `max_tokens`, do not fit the model's context."""


class AdapterNotFoundError(InvalidRequestError):
    """There is no adapter to load at that path, or none to unload of that name."""


class OverloadedError(EngineError):
    """The engine holds as much work as it admits. Try again later."""


class DeadlineError(EngineError, TimeoutError):
    """The request ran past its timeout."""


class UnavailableError(EngineError):
    """The engine is not running, or is shutting down."""


class EngineDeadError(UnavailableError):
    """A fatal error stopped the engine for good. It is the `__cause__`."""


def summarise(error: BaseException) -> str:
    """Return the error's type and the first line of its text, in at most 200 characters."""
    lines = str(error).strip().splitlines()
    first_line = lines[0] if lines else ""
    return f"{type(error).__name__}: {first_line}"[:200]


def checked(value: object, expected: Any, param: str) -> Any:
    """Return a caller's value as the type `expected`, or raise an `InvalidRequestError`.

    The error's `param` is this one, followed by the path to what is wrong, as in `tools[2]`.
    """
    try:
        return msgspec.convert(value, expected)
    except (msgspec.ValidationError, UnicodeError) as error:
        message = str(error)
        # msgspec gives the path only in its text, as in "Expected `int`, got `str` - at `$[2]`".
        located = re.fullmatch(r"(.*) - at `\$(.*)`", message, re.DOTALL)
        if located:
            message = located[1]
            param += located[2]
        raise InvalidRequestError(message[:300], param) from None

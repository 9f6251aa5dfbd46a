"""Checks a caller's value against a type, and names the field if it does not fit."""

import re
from typing import Any

import msgspec

from engine._api.errors import InvalidRequestError


def checked(value: object, expected: Any, param: str) -> Any:
    try:
        return msgspec.convert(value, expected)
    except (msgspec.ValidationError, UnicodeError) as error:
        found = re.fullmatch(r"(.*) - at `\$(.*)`", str(error), re.DOTALL)
        message, path = found.groups() if found else (str(error), "")
        raise InvalidRequestError(message[:300], param + path) from None

"""Decides what becomes of a field that Foveal does not know, at any depth of any request.

Clients add fields every month, so refusing each would make them unusable. Dropping one unseen would
be as bad. So a field is refused only if it is known to change the answer, or looks like a typo for
a known one that is absent. Any other is ignored, named in the reply, and logged once.

Any thread may use this module.
"""

import logging
import re
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from typing import Any

import msgspec

from engine._api.errors import InvalidRequestError

# One letter turns a shorter name into another word, as it turns "seed" into "speed".
_MIN_LENGTH_FOR_TYPO = 5
_MAX_UNKNOWN_PER_OBJECT = 256
_MAX_LOGGED_NAMES = 1024

_logged_names: set[str] = set()


class Unsupported(msgspec.Struct, frozen=True):
    """Describes a field that would change the answer. Its `neutral` values ask for nothing."""

    neutral: tuple[object, ...] = ()
    message: str = "this parameter or value is not supported"


def ignored_fields(
    given: Mapping[str, Any],
    known: Collection[str],
    unsupported: Mapping[str, Unsupported],
    where: str = "",
) -> list[str]:
    """Return the paths of an object's unknown fields, or raise for one that must not be ignored.

    `where` is the object's own path. A field that is null or empty counts as left out, and so does
    an unsupported one that has a neutral value.
    """
    unknown = [name for name, value in given.items() if name not in known and not _is_empty(value)]
    if len(unknown) > _MAX_UNKNOWN_PER_OBJECT:
        message = f"it has over {_MAX_UNKNOWN_PER_OBJECT} unknown fields"
        raise InvalidRequestError(message, where or None)
    ignored_paths = []
    for field in unknown:
        name = str(field)[:100]
        path = f"{where}.{name}" if where else name
        if name in unsupported:
            if not _is_neutral(given[field], unsupported[name]):
                raise InvalidRequestError(unsupported[name].message, path)
            continue
        absent_names = [known_name for known_name in known if given.get(known_name) is None]
        intended = _find_intended_name(name, absent_names)
        if intended is not None:
            message = f"this field is not supported; did you mean {intended}?"
            raise InvalidRequestError(message, path)
        _log_once(name)
        ignored_paths.append(path)
    return ignored_paths


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def _is_neutral(value: object, field: Unsupported) -> bool:
    """Return whether the value of an unsupported field asks for nothing."""
    # Only JSON values are compared, as an array from a Python caller has no plain equality.
    return isinstance(value, str | float | int | list | dict) and value in field.neutral


def _find_intended_name(name: str, candidates: Collection[str]) -> str | None:
    """Return the candidate from which a name differs by its style, a swap or one letter.

    For example, `maxTokens`, `max_tokesn` and `max_token` are all typos for `max_tokens`.
    """
    actual = _normalise(name)
    for candidate in sorted(candidates):
        expected = _normalise(candidate)
        has_same_letters = sorted(actual) == sorted(expected)
        if has_same_letters:
            return candidate
        if len(expected) >= _MIN_LENGTH_FOR_TYPO and _differ_by_one_letter(actual, expected):
            return candidate
    return None


def _differ_by_one_letter(first: str, second: str) -> bool:
    if abs(len(first) - len(second)) > 1:
        return False
    matching_blocks = SequenceMatcher(None, first, second).get_matching_blocks()
    num_matching = sum(block.size for block in matching_blocks)
    return num_matching >= max(len(first), len(second)) - 1


def _normalise(name: str) -> str:
    """Return the name in lower case, and without the separators between its words."""
    return re.sub(r"[-_ ]", "", name.lower())


def _log_once(name: str) -> None:
    """Log that a field is ignored, the first time that any request has it."""
    if name in _logged_names or len(_logged_names) >= _MAX_LOGGED_NAMES:
        return
    _logged_names.add(name)
    # A key that is not a name may be a user's content, so only its first word is logged.
    first_word = re.split(r"[^\w.-]", name[:40])[0]
    logging.getLogger("foveal").info("Requests' field %r has no effect here", first_word)

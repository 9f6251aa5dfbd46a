"""Decides what becomes of a field that Foveal does not know, at any depth of any request.

Clients add fields every month, so refusing each would make them unusable. Dropping one unseen would
be as bad. So a field is refused only if it is known to change the answer, or looks like a slip for
a known one that is absent. Any other is passed over, named in the reply, and logged once.
"""

import logging
import re
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from typing import Any

import msgspec

from engine._api.errors import InvalidRequestError

_MIN_LETTERS_FOR_A_SLIP = 5  # One letter turns a shorter name into another word, as seed to speed.
_MOST_UNKNOWN = 256  # in one object
_MOST_LOGGED = 1024

_logged: set[str] = set()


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
    """Return the places of an object's fields that are passed over, or raise for any other.

    `where` is the object's own place. A field that is null or empty counts as left out.
    """
    unknown = [name for name, value in given.items() if name not in known and not _is_empty(value)]
    if len(unknown) > _MOST_UNKNOWN:
        raise InvalidRequestError(f"it has over {_MOST_UNKNOWN} unknown fields", where or None)
    places = []
    for field in unknown:
        name = str(field)[:100]
        place = f"{where}.{name}" if where else name
        if name in unsupported:
            if not _is_among(given[field], unsupported[name].neutral):
                raise InvalidRequestError(unsupported[name].message, place)
            continue
        near = _near_miss(name, [other for other in known if given.get(other) is None])
        if near is not None:
            raise InvalidRequestError(f"this field is not supported; did you mean {near}?", place)
        _log_once(name)
        places.append(place)
    return places


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def _is_among(value: object, values: tuple[object, ...]) -> bool:
    """Compare only JSON values, as an array from a Python caller has no plain equality."""
    return isinstance(value, str | float | int | list | dict) and value in values


def _near_miss(name: str, known: Collection[str]) -> str | None:
    """Return the known name from which this one differs by its style, a swap or one letter."""
    letters = _letters(name)
    for candidate in sorted(known):
        expected = _letters(candidate)
        if sorted(letters) == sorted(expected):
            return candidate
        if len(expected) >= _MIN_LETTERS_FOR_A_SLIP and _differ_by_one_letter(letters, expected):
            return candidate
    return None


def _differ_by_one_letter(first: str, second: str) -> bool:
    if abs(len(first) - len(second)) > 1:
        return False
    num_matching = sum(
        block.size for block in SequenceMatcher(None, first, second).get_matching_blocks()
    )
    return num_matching >= max(len(first), len(second)) - 1


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _log_once(name: str) -> None:
    if name not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(name)
        first_word = re.split(r"[^\w.-]", name[:40])[0]  # A key that is not a name may be content.
        logging.getLogger("foveal").info("Requests' field %r has no effect here", first_word)

"""Reads the range in time of a video part or an audio part. It mostly runs in a text worker."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec

from engine._api.errors import InvalidRequestError, checked

# Models count from the start of a recording, and the bound keeps Unix times out.
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]

_MAX_FRAGMENT_LENGTH = 1024  # Only this much of a source is searched, as it may be a huge data URI.
_URL_START = re.compile(r"\s{0,64}(data|file|https?):", re.I)
_CLOCK_TIME = re.compile(
    r"(?:(?:(\d{1,6}):)?([0-5]?\d):(?=[0-5]\d(?!\d)))?(\d{1,9}(?:\.\d*)?)", re.A
)


class TimeRange(msgspec.Struct, frozen=True):
    """A stretch of a recording in seconds from its start. It includes `start` but not `end`."""

    start: float = 0.0
    end: float = math.inf


class _Fields(msgspec.Struct, frozen=True):
    start: Seconds | None = None
    end: Seconds | None = None


TIME_RANGE_NAMES = _Fields.__struct_fields__


def read_time_range(
    source: Any, options: Mapping[str, Any], where: str
) -> tuple[Any, TimeRange | None]:
    """Return the source without any range in its URL, and the range that it or the options give."""
    time_range = None
    if isinstance(source, str):
        source, time_range = _split_time_fragment(source, where)

    values = {name: as_plain(options.get(name)) for name in TIME_RANGE_NAMES}
    fields: _Fields = checked(values, _Fields, where)
    if fields.start is not None or fields.end is not None:
        if time_range is not None:
            raise InvalidRequestError("give either start and end, or #t= in the URL", where)
        time_range = TimeRange(fields.start or 0.0, math.inf if fields.end is None else fields.end)
    if time_range is not None and time_range.end <= time_range.start:
        message = f"the end, {time_range.end:g} s, must be after the start, {time_range.start:g} s"
        raise InvalidRequestError(message, where)
    return source, time_range


def as_plain(value: Any) -> Any:
    """Turn a Python caller's numpy value into a number or a list."""
    return value.tolist() if hasattr(value, "tolist") else value


def _split_time_fragment(source: str, where: str) -> tuple[str, TimeRange | None]:
    """Return the source without a media fragment such as `#t=10,20`, and the range in that."""
    position = source.rfind("#", max(0, len(source) - _MAX_FRAGMENT_LENGTH))
    if position == -1:
        return source, None
    pairs = source[position + 1 :].split("&")
    values = [unquote(pair.removeprefix("t=")) for pair in pairs if pair.startswith("t=")]
    if not values:
        return source, None
    time_range = _parse_range(values[-1])
    if time_range is not None:
        return source[:position], time_range
    if not _URL_START.match(source):  # In a plain path, it may be a part of the file's name.
        return source, None
    raise InvalidRequestError(
        f"cannot read #t={values[-1][:40]!r}; write it as #t=90,120 or #t=1:30,2:00", where
    )


def _parse_range(text: str) -> TimeRange | None:
    """Parse `10,20`, `10` or `,20`, each of which may follow `npt:`. Return None for other text."""
    start_text, comma, end_text = text.removeprefix("npt:").partition(",")
    start = 0.0 if comma and not start_text else _parse_time(start_text)
    end = _parse_time(end_text) if comma else math.inf
    if start is None or end is None:
        return None
    return TimeRange(start, end)


def _parse_time(text: str) -> float | None:
    """Return the seconds in `3723.5`, `02:03.5` or `1:02:03.5`, or None for other text."""
    match = _CLOCK_TIME.fullmatch(text)
    if match is None:
        return None
    hours, minutes, seconds = match.groups(default="0")
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds)

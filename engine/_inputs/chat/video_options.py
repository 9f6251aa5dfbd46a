"""Reads the options that only a video part has. It mostly runs in a text worker.

They are its range in time, the timestamps of a list of frames, and whether its sound is wanted.
"""

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec

from engine._api.errors import InvalidRequestError, checked

# Models count from the start of a recording, and the bound keeps Unix times out.
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]

_MIN_FRAME_INTERVAL = 1e-6
_MAX_FRAGMENT_LENGTH = 1024  # Only this much of a source is searched, as it may be a huge data URI.
_URL_START = re.compile(r"\s{0,64}(data|file|https?):", re.I)
_CLOCK_TIME = re.compile(
    r"(?:(?:(\d{1,6}):)?([0-5]?\d):(?=[0-5]\d(?!\d)))?(\d{1,9}(?:\.\d*)?)", re.A
)


class TimeRange(msgspec.Struct, frozen=True):
    """A stretch of a video in seconds from its first frame. It includes `start` but not `end`."""

    start: float = 0.0
    end: float = math.inf


class _Fields(msgspec.Struct, frozen=True):
    start: _Seconds | None = None
    end: _Seconds | None = None
    timestamps: tuple[_Seconds, ...] | None = None
    use_audio_in_video: bool | None = None


VIDEO_OPTION_NAMES = _Fields.__struct_fields__


class VideoOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What a video part says about itself. None stands for an option that it leaves out."""

    time_range: TimeRange | None = None
    timestamps: tuple[float, ...] | None = None
    use_audio_in_video: bool | None = None


def read_video_options(
    given: Mapping[str, Any], fragment_range: TimeRange | None, where: str
) -> VideoOptions:
    """Return the checked options of a part, whose URL may have given `fragment_range`."""
    values = {name: _as_plain(given.get(name)) for name in VIDEO_OPTION_NAMES}
    fields: _Fields = checked(values, _Fields, where)

    time_range = fragment_range
    if fields.start is not None or fields.end is not None:
        if fragment_range is not None:
            raise InvalidRequestError("give either start and end, or #t= in the URL", where)
        time_range = TimeRange(fields.start or 0.0, math.inf if fields.end is None else fields.end)
    if time_range is not None and time_range.end <= time_range.start:
        message = f"the end, {time_range.end:g} s, must be after the start, {time_range.start:g} s"
        raise InvalidRequestError(message, where)

    for earlier, later in pairwise(fields.timestamps or ()):
        if later - earlier < _MIN_FRAME_INTERVAL:
            message = f"each must be later than the one before, but {later:g} follows {earlier:g}"
            raise InvalidRequestError(message, f"{where}.timestamps")
    return VideoOptions(
        time_range=time_range,
        timestamps=fields.timestamps,
        use_audio_in_video=fields.use_audio_in_video,
    )


def _as_plain(value: Any) -> Any:
    """Turn a Python caller's numpy value into a number or a list."""
    return value.tolist() if hasattr(value, "tolist") else value


def split_time_fragment(source: str, where: str) -> tuple[str, TimeRange | None]:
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

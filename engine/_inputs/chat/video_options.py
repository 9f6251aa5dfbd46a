"""Reads the options that only a video part has. It mostly runs in a text worker.

They are the timestamps of a list of frames, and whether its sound is wanted.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import msgspec

from engine._api.errors import InvalidRequestError, checked
from engine._inputs.chat.time_ranges import Seconds, as_plain

_MIN_FRAME_INTERVAL = 1e-6


class VideoOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What a video part says about itself. None stands for an option that it leaves out."""

    timestamps: tuple[Seconds, ...] | None = None
    use_audio_in_video: bool | None = None


VIDEO_OPTION_NAMES = VideoOptions.__struct_fields__


def read_video_options(given: Mapping[str, Any], where: str) -> VideoOptions:
    """Return the checked options of a part."""
    values = {name: as_plain(given.get(name)) for name in VIDEO_OPTION_NAMES}
    options: VideoOptions = checked(values, VideoOptions, where)
    for earlier, later in pairwise(options.timestamps or ()):
        if later - earlier < _MIN_FRAME_INTERVAL:
            message = f"each must be later than the one before, but {later:g} follows {earlier:g}"
            raise InvalidRequestError(message, f"{where}.timestamps")
    return options

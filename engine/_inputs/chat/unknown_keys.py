"""Applies the rule for unknown fields to a chat's messages, parts and calls.

`engine/_api/fields.py` has the rule. This mostly runs in a text worker.
"""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

from engine._api.fields import Unsupported, ignored_fields

# One of these keys in the wrong place, or its plural, holds content that the model would not see.
_CONTENT_KEYS = (
    "text",
    "image",
    "image_url",
    "video",
    "video_url",
    "audio",
    "audio_url",
    "input_audio",
    "file",
    "file_id",
    "image_embeds",
    "document",
    "attachment",
    "part",
)
# Qwen's own tools read these from a part.
_QWEN_PART_OPTIONS = (
    "min_pixels",
    "max_pixels",
    "total_pixels",
    "resized_width",
    "resized_height",
    "nframes",
    "num_frames",
    "min_frames",
    "max_frames",
)
_NEEDS_A_PART = Unsupported(
    neutral=(False,),
    message="each text, image, video or audio clip must be a part of its own in content",
)
_BELONGS_IN_REQUEST = Unsupported(
    neutral=(False,), message="set this in the request's mm_processor_kwargs or media_io_kwargs"
)
_IS_A_RANGE = Unsupported(neutral=(False,), message="set start and end in a video part instead")
_CONTINUES_MESSAGE = Unsupported(
    neutral=(False,), message="set continue_final_message in the request instead"
)
_UNSUPPORTED = MappingProxyType(
    {
        **dict.fromkeys(_CONTENT_KEYS, _NEEDS_A_PART),
        **dict.fromkeys((f"{key}s" for key in _CONTENT_KEYS), _NEEDS_A_PART),
        **dict.fromkeys(_QWEN_PART_OPTIONS, _BELONGS_IN_REQUEST),
        **dict.fromkeys(("video_start", "video_end"), _IS_A_RANGE),
        **dict.fromkeys(("prefix", "partial"), _CONTINUES_MESSAGE),
        **dict.fromkeys(("tools", "pages", "start", "end"), Unsupported(neutral=(False,))),
    }
)


class UnknownKeys:
    """Collects the ignored keys of one prompt. A key that repeats is named at its first path."""

    def __init__(self) -> None:
        self._first_paths: dict[str, str] = {}  # It maps ".colour" to "messages[0].colour".

    @property
    def ignored(self) -> tuple[str, ...]:
        """Return the path of each key that has been ignored so far."""
        return tuple(self._first_paths.values())

    def ignore(self, where: str, key: str) -> None:
        """Record a known key whose value has a form that has no effect."""
        self._first_paths.setdefault(f".{key}", f"{where}.{key}")

    def check(self, fields: Mapping[str, Any], known: Collection[str], where: str) -> None:
        """Record an object's unknown keys, or raise for one that must not be ignored."""
        for path in ignored_fields(fields, known, _UNSUPPORTED, where):
            self._first_paths.setdefault(path.removeprefix(where), path)

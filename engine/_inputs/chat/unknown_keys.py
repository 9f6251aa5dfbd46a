"""Applies the rule for unknown fields to a chat's messages, parts and calls. Runs in a worker."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

from engine._api.fields import Unsupported, ignored_fields

_CONTENT = (
    *("text", "image", "image_url", "video", "video_url", "audio", "audio_url", "input_audio"),
    *("file", "file_id", "image_embeds", "document", "attachment", "part"),
)
# Qwen's own tools read these from a part.
_PART_OPTIONS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"),
    *("nframes", "num_frames", "min_frames", "max_frames", "video_start", "video_end"),
)
_OWN_PART = Unsupported(
    (False,), "each text, image, video or audio clip must be a part of its own in content"
)
_REQUEST_OPTION = Unsupported(
    (False,), "set this in the request's mm_processor_kwargs or media_io_kwargs"
)
_CONTINUES = Unsupported((False,), "set continue_final_message in the request instead")
_UNSUPPORTED = MappingProxyType(
    {
        **dict.fromkeys(_CONTENT, _OWN_PART),
        **dict.fromkeys((f"{name}s" for name in _CONTENT), _OWN_PART),
        **dict.fromkeys(_PART_OPTIONS, _REQUEST_OPTION),
        **dict.fromkeys(("prefix", "partial"), _CONTINUES),
        **dict.fromkeys(("tools", "pages", "start", "end"), Unsupported((False,))),
    }
)


class UnknownKeys:
    """Collects the keys of one prompt that are passed over. Each is named at its first place."""

    def __init__(self) -> None:
        self._first_places: dict[str, str] = {}

    @property
    def ignored(self) -> tuple[str, ...]:
        return tuple(self._first_places.values())

    def ignore(self, where: str, key: str) -> None:
        """Record a known key whose value has a form that has no effect."""
        self._first_places.setdefault(f".{key}", f"{where}.{key}")

    def check(self, given: Mapping[str, Any], known: Collection[str], where: str) -> None:
        for place in ignored_fields(given, known, _UNSUPPORTED, where):
            self._first_places.setdefault(place.removeprefix(where), place)

"""Merges a request's media options with the engine's. It mostly runs in a text worker."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from engine._api.errors import InvalidRequestError, StartupError, checked
from engine._api.settings import Modality, Settings
from engine._inputs.media.frame_sampling import SAMPLING_KEYS, FrameSampling, read_sampling
from engine._inputs.media.size_ceiling import merge_processor_kwargs
from engine._models.families.family import Family

# Processors return these. Some clients send them back as options, where they mean nothing.
_OUTPUT_KEYS = (
    "pixel_values",
    "pixel_values_videos",
    "pixel_attention_mask",
    "image_grid_thw",
    "video_grid_thw",
    "second_per_grid_ts",
)
_USE_AUDIO = "use_audio_in_video"
_NOT_FOR_THE_FAMILY = (*_OUTPUT_KEYS, *SAMPLING_KEYS, _USE_AUDIO)


class MediaOptions(msgspec.Struct, frozen=True, kw_only=True):
    """A request's media options, merged with the engine's and checked against the model."""

    processor_kwargs: Mapping[str, Any]
    sampling: FrameSampling
    salt: str | None
    fixed_size: Collection[Modality]  # The request itself has set the size of these.
    capped: Collection[Modality]  # The engine bounds their size, and the request may change it.
    use_audio_in_video: bool = False
    tower_key: str | None = None  # It is that of the request's adapter.


class MediaOptionsReader:
    """Holds the engine's own media options, and lays each request's over them."""

    def __init__(self, family: Family, settings: Settings) -> None:
        self._family = family
        self._settings = settings
        self._default_kwargs = _without_nulls(settings.mm_processor_kwargs)
        media_io_kwargs = _without_nulls(settings.media_io_kwargs)
        try:
            self._sampling = read_sampling(media_io_kwargs, self._default_kwargs, FrameSampling())
            self.defaults = self.read({}, {}, salt=None)
        except InvalidRequestError as error:  # The engine's own options are wrong.
            raise StartupError(str(error)) from None

    def read(
        self,
        mm_processor_kwargs: Mapping[str, Any],
        media_io_kwargs: Mapping[str, Any],
        salt: str | None,
        tower_key: str | None = None,
    ) -> MediaOptions:
        """Return the request's options over the engine's, or raise if the model refuses them."""
        request_kwargs = _without_nulls(mm_processor_kwargs)
        merged_kwargs = merge_processor_kwargs(self._default_kwargs, request_kwargs)
        processor_kwargs = {
            name: value for name, value in merged_kwargs.items() if name not in _NOT_FOR_THE_FAMILY
        }
        option_names = self._family.option_names
        unknown = processor_kwargs.keys() - option_names
        if unknown:
            raise InvalidRequestError(
                f"{min(unknown)[:40]!r} is not allowed; this model takes "
                f"{', '.join(option_names) or 'no options'}",
                "mm_processor_kwargs",
            )
        if processor_kwargs:  # This raises for a wrong value, even if the request has no media.
            self._family.options(processor_kwargs, low_detail=False)
        sampling = read_sampling(_without_nulls(media_io_kwargs), request_kwargs, self._sampling)
        use_audio_in_video = uses_audio_in_video(request_kwargs, self._settings)
        if use_audio_in_video and self._family.audio is None:
            message = "this model does not take audio input"
            raise InvalidRequestError(message, f"mm_processor_kwargs.{_USE_AUDIO}")

        fixed_size = []
        capped = []
        sets_an_option = bool(request_kwargs.keys() & option_names)
        has_ceiling = bool(self._default_kwargs.keys() & self._family.ceiling_options())
        for modality, processor in self._family.processors.items():
            if request_kwargs.keys() & processor.size_options():
                fixed_size.append(modality)
            if sets_an_option and has_ceiling:
                capped.append(modality)
        return MediaOptions(
            processor_kwargs=processor_kwargs,
            sampling=sampling,
            salt=salt,
            fixed_size=fixed_size,
            capped=capped,
            use_audio_in_video=use_audio_in_video,
            tower_key=tower_key,
        )


def uses_audio_in_video(mm_processor_kwargs: Mapping[str, Any], settings: Settings) -> bool:
    """Return whether a request's videos bring their sound, unless a part says otherwise."""
    value = mm_processor_kwargs.get(_USE_AUDIO)
    if value is None:
        value = settings.mm_processor_kwargs.get(_USE_AUDIO)
    return bool(checked(value, bool | None, f"mm_processor_kwargs.{_USE_AUDIO}"))


def _without_nulls(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop each null, which stands for an option left out, from the options and their groups."""
    present = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            present[name] = {key: inner for key, inner in value.items() if inner is not None}
        elif value is not None:
            present[name] = value
    return present

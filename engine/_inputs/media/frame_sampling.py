"""Which frames of a video are used, from each place where vLLM's and Qwen's callers say so."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

import media
from engine._api.errors import InvalidRequestError, checked
from engine._inputs.chat.parts import Rate

_Default = Callable[[media.VideoHeader], list[int]]  # the checkpoint's own sampling


class _Video(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    fps: Annotated[float, Meta(gt=0, le=1000)] | None = None
    num_frames: Annotated[int, Meta(ge=1)] | None = None


class _MediaIo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    video: _Video = _Video()


class _Processor(msgspec.Struct, frozen=True):
    fps: Rate | list[Rate] = []
    num_frames: Annotated[int, Meta(ge=1)] | None = None
    do_sample_frames: bool | None = None


PROCESSOR_KEYS = _Processor.__struct_fields__  # among `mm_processor_kwargs`, for any model


class FrameSampling(msgspec.Struct, frozen=True):
    fps: float | None = None  # from `media_io_kwargs`
    rates: tuple[float, ...] = ()  # from `mm_processor_kwargs`: one for all videos, or one each
    num_frames: int | None = None
    do_sample_frames: bool | None = None
    inherited: bool = False  # the numbers are the engine's, not the request's

    def of_file(
        self, header: media.VideoHeader, fps: float | None, number: int, default: _Default
    ) -> list[int]:
        """The frames to decode of the video `number`, whose part gave `fps`."""
        count = None if fps and self.inherited else self.num_frames
        fps = fps or _least(self.fps, self.rate(number))
        if fps or count or self.do_sample_frames is False:
            return media.sample_indices(header, fps=fps, num_frames=count)
        return default(header)

    def of_frames(
        self, count: int, fps: float | None, number: int, default: _Default
    ) -> tuple[float, list[int]]:
        """The rate of frames that a caller has picked, and those to use: all, unless it asks."""
        own = FrameSampling() if self.inherited else self
        wanted = own.rate(number)
        fps = max(fps or own.fps or wanted or 1, 1e-3)
        stamps = np.arange(count)  # as a clip, of which only the timing is read
        header = media.VideoHeader(
            width=1,
            height=1,
            duration=count / fps,
            fps=fps,
            total_frames=count,
            quarter_turns=0,
            tick=1 / fps,
            stamps=stamps,
            key_stamps=stamps,
        )
        if not self.do_sample_frames:
            wanted = None
        elif not (wanted or own.num_frames):
            return fps, default(header)
        return fps, media.sample_indices(header, fps=wanted, num_frames=own.num_frames)

    def rate(self, number: int) -> float | None:
        if len(self.rates) <= 1:
            return next(iter(self.rates), None)
        if number >= len(self.rates):
            raise InvalidRequestError("must have a rate for each video", "mm_processor_kwargs.fps")
        return self.rates[number]


def read_sampling(
    media_io: Mapping[str, Any], processor: Mapping[str, Any], engine: FrameSampling
) -> FrameSampling:
    """Any rate or count that is given replaces all of the `engine`'s."""
    if media_io.keys() & _Video.__struct_fields__:  # without the modality around them
        media_io = {"video": media_io}
    given = {name: _unbounded(value) for name, value in media_io.items() if value != {}}
    video: _Video = checked(given, _MediaIo, "media_io_kwargs").video
    options: _Processor = checked(_unbounded(processor), _Processor, "mm_processor_kwargs")
    sample = options.do_sample_frames
    sample = engine.do_sample_frames if sample is None else sample
    if not ("video" in media_io or options.fps or "num_frames" in processor):
        return replace(engine, do_sample_frames=sample, inherited=True)
    rates = options.fps if isinstance(options.fps, list) else [options.fps]
    count = _least(video.num_frames, options.num_frames)
    return FrameSampling(video.fps, tuple(rates), count, sample)


def _unbounded(options: Any) -> Any:
    """To vLLM, -1 is no bound."""
    if not isinstance(options, Mapping):
        return options
    return {
        name: value
        for name, value in options.items()
        if not (name in _Video.__struct_fields__ and isinstance(value, int | float) and value == -1)
    }


def _least(*values: Any) -> Any:
    return min(filter(None, values), default=None)

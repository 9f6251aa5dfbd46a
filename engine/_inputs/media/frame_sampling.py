"""Decides which frames of a video are used. It runs in the text and media workers.

The callers of vLLM and Qwen say so in three places: in a part's `fps`, in `media_io_kwargs`, and in
`mm_processor_kwargs`. The engine's settings may have the last two as well.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

import media
from engine._api.errors import InvalidRequestError, checked
from engine._inputs.chat.parts import FrameRate, Part
from engine._inputs.chat.time_ranges import TimeRange
from engine._inputs.media.frame_grid import FrameGrid, finest_binary_step
from engine._models.families.processors import VideoProcessor

_Number = TypeVar("_Number", int, float)
_DefaultSampler = Callable[[media.VideoHeader], list[int]]  # It samples as the checkpoint does.

_MIN_FPS = 1e-3
_MAX_FPS = 1e3


class _VideoIoKwargs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    fps: Annotated[float, Meta(gt=0, le=1000)] | None = None
    num_frames: Annotated[int, Meta(ge=1)] | None = None


class _MediaIoKwargs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    video: _VideoIoKwargs = _VideoIoKwargs()


class _ProcessorKwargs(msgspec.Struct, frozen=True):
    fps: FrameRate | list[FrameRate] = []
    num_frames: Annotated[int, Meta(ge=1)] | None = None
    do_sample_frames: bool | None = None


_VIDEO_IO_KEYS = _VideoIoKwargs.__struct_fields__
SAMPLING_KEYS = _ProcessorKwargs.__struct_fields__  # Any model takes these `mm_processor_kwargs`.


class FrameSampling(msgspec.Struct, frozen=True, kw_only=True):
    """Says how the videos of one request are sampled, unless a part has its own `fps`."""

    media_io_fps: float | None = None
    processor_fps: tuple[float, ...] = ()  # It has one rate for all videos, or one for each.
    num_frames: int | None = None
    do_sample_frames: bool | None = None
    inherited: bool = False  # The rates and the count are the engine's, and not the request's.

    def sample_file(
        self,
        header: media.VideoHeader,
        part_fps: float | None,
        video_index: int,
        default_sampler: _DefaultSampler,
    ) -> list[int]:
        """Return the indices of the frames to decode from a video file."""
        fps, num_frames = self._rate_and_count(part_fps, video_index)
        if fps or num_frames or self.do_sample_frames is False:
            return media.sample_indices(header, fps=fps, num_frames=num_frames)
        return default_sampler(header)

    def sample_range(
        self,
        header: media.VideoHeader,
        time_range: TimeRange,
        part: Part,
        processor: VideoProcessor,
    ) -> FrameGrid:
        """Return the grid of frames for a range of a video file.

        A rate gives the grid's step. Without one, the step is a power of two in seconds. A count,
        which may be the checkpoint's for a clip of this length, doubles the step until it is met.
        """
        fps, num_frames = self._rate_and_count(part.fps, part.video_index)
        if fps:
            step = 1 / max(fps, _MIN_FPS)
        elif not num_frames and self.do_sample_frames is False:
            step = 1 / header.fps
        else:
            step = finest_binary_step(header.fps)
            if not num_frames:
                # Checkpoints round their count down, which must not halve their usual rate.
                seconds = math.ceil(time_range.end - time_range.start)
                clip_fps = min(header.fps, _MAX_FPS)
                clip = _even_header(math.ceil(seconds * clip_fps), clip_fps)
                num_frames = len(processor.default_frames(clip))
        grid = FrameGrid(time_range, step, processor.frames_per_tile)
        return grid.thinned(num_frames) if num_frames else grid

    def _rate_and_count(
        self, part_fps: float | None, video_index: int
    ) -> tuple[float | None, int | None]:
        """Return the `fps` and the `num_frames` that apply to a video file."""
        num_frames = self.num_frames
        if part_fps and self.inherited:  # A part's rate replaces the engine's count too.
            num_frames = None
        fps = part_fps or _lower_limit(self.media_io_fps, self.processor_fps_for(video_index))
        return fps, num_frames

    def sample_frame_list(
        self, total_frames: int, part: Part, default_sampler: _DefaultSampler
    ) -> tuple[float, list[int]]:
        """Return the rate of frames that a caller has sampled already, and the indices to use.

        All are used, unless the request sets `num_frames`, or `do_sample_frames` is set. The
        engine's own rates and count do not apply.
        """
        requested = FrameSampling() if self.inherited else self
        target_fps = requested.processor_fps_for(part.video_index)
        if part.video.timestamps:
            header = _timestamped_header(part.video.timestamps)
        else:
            source_fps = part.fps or requested.media_io_fps or target_fps or 1
            header = _even_header(total_frames, max(source_fps, _MIN_FPS))
        if not self.do_sample_frames:
            indices = media.sample_indices(header, num_frames=requested.num_frames)
        elif target_fps or requested.num_frames:
            indices = media.sample_indices(header, fps=target_fps, num_frames=requested.num_frames)
        else:
            indices = default_sampler(header)
        return header.fps, indices

    def processor_fps_for(self, video_index: int) -> float | None:
        if not self.processor_fps:
            return None
        if len(self.processor_fps) == 1:
            return self.processor_fps[0]
        if video_index >= len(self.processor_fps):
            raise InvalidRequestError("must have a rate for each video", "mm_processor_kwargs.fps")
        return self.processor_fps[video_index]


def read_sampling(
    media_io_kwargs: Mapping[str, Any], processor_kwargs: Mapping[str, Any], defaults: FrameSampling
) -> FrameSampling:
    """Return the sampling that the options ask for. Any rate or count replaces all defaults."""
    if media_io_kwargs.keys() & _VIDEO_IO_KEYS:  # The caller has left out the modality.
        media_io_kwargs = {"video": media_io_kwargs}
    by_modality = {
        modality: _without_unlimited(options)
        for modality, options in media_io_kwargs.items()
        if options != {}
    }
    video_io: _VideoIoKwargs = checked(by_modality, _MediaIoKwargs, "media_io_kwargs").video
    processor: _ProcessorKwargs = checked(
        _without_unlimited(processor_kwargs), _ProcessorKwargs, "mm_processor_kwargs"
    )

    do_sample_frames = processor.do_sample_frames
    if do_sample_frames is None:
        do_sample_frames = defaults.do_sample_frames
    has_numbers = "video" in media_io_kwargs or processor.fps or "num_frames" in processor_kwargs
    if not has_numbers:
        return replace(defaults, do_sample_frames=do_sample_frames, inherited=True)
    rates = processor.fps if isinstance(processor.fps, list) else [processor.fps]
    return FrameSampling(
        media_io_fps=video_io.fps,
        processor_fps=tuple(rates),
        num_frames=_lower_limit(video_io.num_frames, processor.num_frames),
        do_sample_frames=do_sample_frames,
    )


def _timestamped_header(timestamps: Sequence[float]) -> media.VideoHeader:
    """Return a header of which only the timing means anything, for frames at these seconds."""
    mean_fps = 1.0
    if len(timestamps) > 1:
        mean_fps = (len(timestamps) - 1) / (timestamps[-1] - timestamps[0])
    microseconds = np.round(np.array(timestamps) * 1e6).astype(np.int64)
    header = _even_header(len(timestamps), mean_fps)
    return replace(header, tick=1e-6, stamps=microseconds, key_stamps=microseconds)


def _even_header(total_frames: int, fps: float) -> media.VideoHeader:
    """Return the header of a video with these frames, of which only the timing means anything."""
    stamps = np.arange(total_frames)
    return media.VideoHeader(
        width=1,
        height=1,
        duration=total_frames / fps,
        fps=fps,
        total_frames=total_frames,
        quarter_turns=0,
        tick=1 / fps,
        stamps=stamps,
        key_stamps=stamps,
    )


def _without_unlimited(options: Any) -> Any:
    """Drop an `fps` or a `num_frames` of -1, which to vLLM means no limit."""
    if not isinstance(options, Mapping):
        return options
    limited = {}
    for name, value in options.items():
        is_unlimited = name in _VIDEO_IO_KEYS and isinstance(value, int | float) and value == -1
        if not is_unlimited:
            limited[name] = value
    return limited


def _lower_limit(first: _Number | None, second: _Number | None) -> _Number | None:
    """Return the lower of two limits, either of which may be unset."""
    if first is None:
        return second
    if second is None:
        return first
    return min(first, second)

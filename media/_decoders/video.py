"""Probing a video, and decoding its chosen frames into one array, on a worker thread."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from media._decoders.animation import is_webp, webp_frames
from media._decoders.container import damaged
from media._decoders.decoded import Video
from media._decoders.display import DisplayTransform, FrameConverter
from media._decoders.video_estimate import estimate_header, index_around
from media._decoders.video_index import VideoHeader, index_video
from media._decoders.video_seeking import find_frames
from media._errors import MediaError
from media._local_file import LocalFile
from media._policy import DEFAULT_POLICY, Policy, check_pixels

_EachFrame = Callable[[NDArray[np.uint8]], NDArray[Any]]
# Containers round timestamps, often to a millisecond, so a frame may seem to start this much late.
_ROUNDING_SECONDS = 0.0015


def probe_video(data: bytes | LocalFile, *, policy: Policy = DEFAULT_POLICY) -> VideoHeader:
    """Index a video and check it against the limits, decoding only a few keyframes.

    Of a long `LocalFile`, only the two ends are read, and the header is marked as `estimated`.
    """
    header = None
    if isinstance(data, LocalFile):
        header = estimate_header(data, policy)
    return header or index_video(data, policy)


def decode_video(
    data: bytes | LocalFile,
    header: VideoHeader,
    indices: Sequence[int],
    *,
    each: _EachFrame | None = None,
    policy: Policy = DEFAULT_POLICY,
) -> Video:
    """Decode the frames at `indices`, in ascending order and each once.

    `each` receives every frame as it is decoded (upright, HxWx3 uint8, the header's size), and
    only its result is kept. A frame that will not decode is replaced by a neighbour, or is left
    out: the result's `frame_indices` and `timestamps` describe what it really holds.
    """
    wanted = sorted({int(index) for index in indices})
    if not wanted or wanted[0] < 0 or wanted[-1] >= header.total_frames:
        raise MediaError(f"expected one or more frame indices in 0..{header.total_frames - 1}")
    if not header.estimated:
        return _decode_indexed(data, header, wanted, each, policy)

    index, shown = _frames_shown_at(data, header, header.stamps[wanted], policy)
    video = _decode_indexed(data, index, sorted(set(shown)), each, policy)
    frame_indices = _estimated_indices(header, index.stamps[list(video.frame_indices)])
    return replace(video, frame_indices=frame_indices, total_frames=header.total_frames)


def decode_video_at(
    data: bytes | LocalFile,
    header: VideoHeader,
    times: Sequence[float],
    *,
    each: _EachFrame | None = None,
    policy: Policy = DEFAULT_POLICY,
) -> Video:
    """Decode the frame that a player shows at each of `times`, in seconds from the first frame.

    The result has one frame for each time, with that time as its timestamp, so a frame that stays
    on screen is repeated. A frame that will not decode is replaced by a neighbour, which has its
    own timestamp. `each` is as in `decode_video`.
    """
    in_range = all(0 <= time <= header.duration for time in times)
    if not len(times) or not in_range or list(times) != sorted(times):
        raise MediaError(f"expected one or more ascending times from 0 to {header.duration:g} s")
    moments = header.stamps[0] + np.floor(np.asarray(times) / header.tick + 1e-6).astype(np.int64)
    index, shown = _frames_shown_at(data, header, moments, policy)
    video = _decode_indexed(data, index, sorted(set(shown)), each, policy)

    # The next frame that was decoded stands in for a damaged one, or at the end, the last.
    positions = np.searchsorted(video.frame_indices, shown).clip(max=len(video.frames) - 1)
    frame_indices = tuple(video.frame_indices[position] for position in positions)
    timestamps = []
    for time, wanted_index, frame_index in zip(times, shown, frame_indices, strict=True):
        if frame_index == wanted_index:
            timestamps.append(float(time))
        else:
            timestamps.append(_seconds_from_start(index, frame_index))
    if header.estimated:
        frame_indices = _estimated_indices(header, index.stamps[list(frame_indices)])
    frames = video.frames
    if len(frames) != len(positions):
        frames = frames[positions]
    return replace(
        video,
        frames=frames,
        timestamps=tuple(timestamps),
        frame_indices=frame_indices,
        total_frames=header.total_frames,
    )


def _frames_shown_at(
    data: bytes | LocalFile, header: VideoHeader, moments: NDArray[np.int64], policy: Policy
) -> tuple[VideoHeader, list[int]]:
    """Return a true index, and in it the frame on screen at each of the ascending timestamps."""
    slack_seconds = min(_ROUNDING_SECONDS, 0.25 / header.fps)
    moments = moments + int(slack_seconds / header.tick)
    index = header
    if header.estimated:
        index = index_around(data, header, moments.tolist(), policy)
    shown = np.searchsorted(index.stamps, moments, side="right") - 1
    return index, shown.clip(min=0).tolist()


def _estimated_indices(header: VideoHeader, stamps: NDArray[np.int64]) -> tuple[int, ...]:
    """Return the numbers of the estimated header's frames that are nearest to these timestamps."""
    nearest = np.interp(stamps, header.stamps, np.arange(header.total_frames))
    return tuple(round(index) for index in nearest.tolist())


def _decode_indexed(
    data: bytes | LocalFile,
    header: VideoHeader,
    wanted: list[int],
    each: _EachFrame | None,
    policy: Policy,
) -> Video:
    """Decode the frames at `wanted`, which are distinct and ascending, by a true index."""
    check_pixels(header.width, header.height, "video", policy)
    if isinstance(data, bytes) and is_webp(data):
        frames = webp_frames(data, wanted, policy)
    else:
        frames = _ffmpeg_frames(data, header, wanted, policy)

    stack: NDArray[Any] | None = None
    decoded_indices: list[int] = []
    with closing(frames):
        for index, pixels in frames:
            processed = pixels if each is None else each(pixels)
            if stack is None:  # Only the first result tells the shape and the dtype.
                stack = np.empty((len(wanted), *processed.shape), processed.dtype)
            stack[len(decoded_indices)] = processed
            decoded_indices.append(index)
    if stack is None:
        raise damaged("video")
    return Video(
        frames=stack[: len(decoded_indices)],
        timestamps=tuple(_seconds_from_start(header, index) for index in decoded_indices),
        frame_indices=tuple(decoded_indices),
        fps=header.fps,
        duration=header.duration,
        total_frames=header.total_frames,
    )


def _ffmpeg_frames(
    data: bytes | LocalFile, header: VideoHeader, wanted: list[int], policy: Policy
) -> Generator[tuple[int, NDArray[np.uint8]]]:
    """Yield the index and the RGB pixels of each wanted frame, as a player shows it."""
    converter = FrameConverter(_display_transform(header))
    with closing(find_frames(data, header, wanted, policy)) as frames:
        for index, frame in frames:
            yield index, converter.convert(frame)


def _display_transform(header: VideoHeader) -> DisplayTransform:
    """Return the header's transform. For a header built without one, use its quarter turns."""
    if header.layout is not None:
        return header.layout
    stored_size = (header.width, header.height)
    if header.quarter_turns % 2 == 1:
        stored_size = (header.height, header.width)
    return DisplayTransform(stored_size, degrees=90 * header.quarter_turns)


def _seconds_from_start(header: VideoHeader, index: int) -> float:
    return (int(header.stamps[index]) - int(header.stamps[0])) * header.tick

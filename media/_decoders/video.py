"""Decoding the chosen frames of a video into one array, on a worker thread."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from media._decoders.animation import is_webp, webp_frames
from media._decoders.container import damaged
from media._decoders.decoded import Video
from media._decoders.display import DisplayTransform, FrameConverter
from media._decoders.video_index import VideoHeader
from media._decoders.video_seeking import find_frames
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, Policy, check_pixels


def decode_video(
    data: bytes,
    header: VideoHeader,
    indices: Sequence[int],
    *,
    each: Callable[[NDArray[np.uint8]], NDArray[Any]] | None = None,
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
    check_pixels(header.width, header.height, "video", policy)
    if is_webp(data):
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
    data: bytes, header: VideoHeader, wanted: list[int], policy: Policy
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

"""Choosing which of a video's frames to decode. It reads only the header, on any thread."""

import math
from numbers import Integral, Real

import numpy as np

from media._decoders.video_index import VideoHeader
from media._errors import MediaError


def sample_indices(
    header: VideoHeader, *, fps: float | None = None, num_frames: int | None = None
) -> list[int]:
    """Choose distinct frames, evenly spaced in time from the first to the last.

    `fps` asks for that many a second, and `num_frames` for that many in all. The smaller count
    wins; with neither, every frame is chosen.

    For example, 4 frames are wanted of 5 that are shown at 0, 1, 2, 3 and 12 seconds. The evenly
    spaced times are 0, 4, 8 and 12, and the frames nearest to them are 0, 3, 4 and 4. Moving the
    repeat forward gives 0, 3, 4 and 5. There is no frame 5, so the last three move back by one,
    and the result is 0, 2, 3 and 4.
    """
    num_samples = _num_samples(header, fps, num_frames)
    frame_times = header.stamps.astype(np.float64)
    sample_times = np.linspace(frame_times[0], frame_times[-1], num_samples)
    nearest = np.interp(sample_times, frame_times, np.arange(header.total_frames)).round()
    # At a variable frame rate, several times can fall on one frame. The samples are distinct if
    # the number of frames skipped before each never falls, and in range if it stays in the limit.
    sample_numbers = np.arange(num_samples)
    num_skipped = np.maximum.accumulate(nearest - sample_numbers)
    num_skipped = num_skipped.clip(0, header.total_frames - num_samples)
    return [int(index) for index in sample_numbers + num_skipped]


def _num_samples(header: VideoHeader, fps: float | None, num_frames: int | None) -> int:
    """Validate the caller's options, and return how many frames they ask for."""
    num_samples = header.total_frames
    if fps is not None:
        if not _is_positive(fps, Real):
            raise MediaError("fps must be a number above 0")
        if fps < header.total_frames / header.duration:
            num_samples = max(1, round(header.duration * fps))
    if num_frames is not None:
        if not _is_positive(num_frames, Integral):
            raise MediaError("num_frames must be a whole number above 0")
        num_samples = min(num_samples, num_frames)
    return num_samples


def _is_positive(value: float, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool) and 0 < value < math.inf

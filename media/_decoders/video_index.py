"""Finding out which frames a video really has, and choosing among them."""

from __future__ import annotations

import math
from array import array
from contextlib import suppress
from numbers import Integral, Real
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from numpy.typing import NDArray

from media._decoders.container import damaged, decode, open_stream, stamped_packets
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, Policy, check_pixels

if TYPE_CHECKING:
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream


class VideoHeader(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """A clip's upright size, length in seconds, mean frame rate and true number of frames.

    The other fields are the index that `decode_video` seeks with.
    """

    width: int
    height: int
    duration: float
    fps: float
    total_frames: int
    quarter_turns: int  # Anticlockwise, to make a stored frame upright.
    tick: float  # Seconds in one unit of the stamps below.
    stamps: NDArray[np.int64]  # When each frame is shown, ascending.
    key_stamps: NDArray[np.int64]  # The frames that decoding can start from, ascending.


def probe_video(data: bytes, *, policy: Policy = DEFAULT_POLICY) -> VideoHeader:
    """Index a video and check it against the limits, decoding only its first frame.

    Frames are counted from the packets, because containers often state no count or a wrong one.
    """
    with open_stream(data, "video", policy) as (container, stream):
        check_pixels(stream.codec_context.width, stream.codec_context.height, "video", policy)
        tick = float(stream.time_base)
        if (stated := (container.duration or 0) / 1e6) > policy.max_video_seconds:
            _check_ending(data, stated, policy)
        shown, keys = array("q"), array("q")
        first: list[VideoFrame] = []
        start, last, last_length = math.inf, -math.inf, 0
        for stamp, packet in stamped_packets(container, stream):
            first = first or decode(stream, packet)
            if packet.is_keyframe:
                keys.append(stamp)
            if not packet.is_discard:  # An edit list hides these.
                shown.append(stamp)
                start = min(start, stamp)
                if stamp > last:
                    last, last_length = stamp, packet.duration or 0
                    _check_length((last - start) * tick, policy)
        first = first or decode(stream, None)
        if not first or not shown:
            raise _undecodable(stream, policy)
        frame = first[0]
        check_pixels(frame.width, frame.height, "video", policy)
        stamps = np.unique(shown)
        if frame.pts is not None and frame.pts <= stamps[-1]:
            stamps = stamps[stamps >= frame.pts]  # A cut clip may begin with unusable frames.
        duration, fps = _timing(stream, stamps, last_length)
        _check_length(duration, policy)
        turns = round(frame.rotation / 90) % 4 if abs(frame.rotation) <= 360 else 0
        return VideoHeader(
            width=frame.height if turns % 2 else frame.width,
            height=frame.width if turns % 2 else frame.height,
            duration=duration,
            fps=fps,
            total_frames=len(stamps),
            quarter_turns=turns,
            tick=tick,
            stamps=stamps,
            key_stamps=np.unique(keys),
        )


def sample_indices(
    header: VideoHeader, *, fps: float | None = None, num_frames: int | None = None
) -> list[int]:
    """Choose distinct frames, evenly spaced in time from the first to the last.

    `fps` asks for that many a second, and `num_frames` for that many in all. The smaller count
    wins; with neither, every frame is chosen.
    """
    count = total = header.total_frames
    if fps is not None:
        if not _is_positive(fps, Real):
            raise MediaError("fps must be a number above 0")
        if fps < total / header.duration:
            count = max(1, round(header.duration * fps))
    if num_frames is not None:
        if not _is_positive(num_frames, Integral):
            raise MediaError("num_frames must be a whole number above 0")
        count = min(count, num_frames)
    times = header.stamps.astype(np.float64)
    nearest = np.interp(np.linspace(times[0], times[-1], count), times, np.arange(total)).round()
    # At a variable rate several moments can fall on one frame: move those on to its neighbours.
    rank = np.arange(count)
    skipped = np.maximum.accumulate(nearest - rank).clip(0, total - count)
    return [int(index) for index in skipped + rank]


def _is_positive(value: float, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and 0 < value < math.inf


def _timing(
    stream: VideoStream, stamps: NDArray[np.int64], last_length: int
) -> tuple[float, float]:
    """Return the duration and the mean frame rate."""
    tick, count = float(stream.time_base or 0), len(stamps)
    span = (int(stamps[-1]) - int(stamps[0])) * tick
    stated = float(stream.guessed_rate or 0)
    # Stamps are rounded to a tick, so the stated rate is the more exact one where they agree.
    if stated > 0 and count > 1 and abs(span - (count - 1) / stated) < min(tick, 0.5 / stated):
        return count / stated, stated
    typical = span / (count - 1) if count > 1 else 1 / (stated if stated > 0 else 1)
    duration = span + (last_length * tick if last_length > 0 else typical)
    return duration, count / duration


def _check_ending(data: bytes, stated: float, policy: Policy) -> None:
    """Confirm an excessive stated length from the last packets, which spares a long scan."""
    import av

    with open_stream(data, "video", policy) as (container, stream), suppress(av.FFmpegError):
        tick, start = float(stream.time_base), stream.start_time or 0
        container.seek(min(start + int(stated / tick), 2**62), stream=stream)
        for stamp, packet in stamped_packets(container, stream):
            if not packet.is_discard:
                _check_length((stamp - start) * tick, policy)


def _check_length(seconds: float, policy: Policy) -> None:
    if seconds > policy.max_video_seconds:
        raise MediaError(
            f"the video is longer than the limit of {policy.max_video_seconds:g} s "
            "(max_video_seconds)"
        )


def _undecodable(stream: VideoStream, policy: Policy) -> MediaError:
    if stream.codec_context.width:
        return damaged("video")
    # FFmpeg forgets the size of frames that it refused to allocate.
    return MediaError(
        f"the video is damaged, or its frames are over the limit of {policy.max_pixels:,} pixels "
        "(max_pixels)"
    )

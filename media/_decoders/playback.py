"""Decoding a video from its start, as a player does, on a worker thread.

This is for streams whose own timestamps cannot identify their frames.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from media._decoders.container import decode_all

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream

_BROADCAST_FORMATS = ("mpeg", "mpegts")
_DTS_ONLY_FORMATS = ("avi", "asf")  # These store when a frame is decoded, not when it is shown.
MAX_GAP_SECONDS = 10  # FFmpeg's own player has the same limit.


def clock_may_jump(container: InputContainer) -> bool:
    """Say whether the format's clock may jump, as it does where two recordings were joined."""
    return container.format.name in _BROADCAST_FORMATS


def max_gap_ticks(container: InputContainer, stream: VideoStream) -> float:
    """Return the longest time, in ticks, that may really pass from one frame to the next."""
    if clock_may_jump(container):
        return MAX_GAP_SECONDS / float(stream.time_base or 1)
    return math.inf


def lacks_display_times(container: InputContainer, stream: VideoStream) -> bool:
    """Say whether the timestamps follow the order of the packets, where the frames may not."""
    codec = stream.codec_context.name
    return container.format.name in _DTS_ONLY_FORMATS and codec in ("h264", "hevc")


def play(container: InputContainer, stream: VideoStream) -> Iterator[tuple[int, VideoFrame]]:
    """Yield every frame with a timestamp that is later than the last, and its own where possible.

    For example, two joined recordings that state 0, 40, 80, 0, 40 give 0, 40, 80, 120, 160.
    """
    max_gap = max_gap_ticks(container, stream)
    uses_dts = container.format.name in _DTS_ONLY_FORMATS
    frames_per_tick = float(stream.guessed_rate or 25) * float(stream.time_base or 1)
    frame_interval = max(1, round(1 / frames_per_tick))
    timestamp = None
    clock_offset = 0
    for frame in decode_all(container, stream):
        stated = frame.dts if uses_dts else frame.pts
        if timestamp is None:
            timestamp = stated or 0
        elif stated is None:
            timestamp += frame_interval
        else:
            elapsed = stated + clock_offset - timestamp
            if -frame_interval < elapsed <= max_gap:
                timestamp += max(1, elapsed)
                if elapsed > 1:
                    frame_interval = elapsed
            else:  # The stream's clock was reset.
                timestamp += frame_interval
                clock_offset = timestamp - stated
        yield timestamp, frame

"""Decoding a stream from its start, as a player does, where its stamps cannot name its frames."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from media._decoders.container import decode, packets

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream

_BROADCAST = ("mpeg", "mpegts")
_BY_PACKET = ("avi", "asf")  # These store when a frame is decoded, not when it is shown.
_MAX_GAP = 10  # Seconds, as in FFmpeg's own player.


def may_jump(container: InputContainer) -> bool:
    """Say whether the format's clock may jump, as it does where two recordings were joined."""
    return container.format.name in _BROADCAST


def longest_gap(container: InputContainer, stream: VideoStream) -> float:
    """Return the most ticks that may really pass from one frame to the next."""
    return _MAX_GAP / float(stream.time_base or 1) if may_jump(container) else float("inf")


def lacks_display_times(container: InputContainer, stream: VideoStream) -> bool:
    """Say whether the stamps follow the order of the packets, where the frames may not."""
    codec = stream.codec_context.name
    return container.format.name in _BY_PACKET and codec in ("h264", "hevc")


def play(container: InputContainer, stream: VideoStream) -> Iterator[tuple[int, VideoFrame]]:
    """Yield every frame with a stamp that is later than the last, and its own where possible."""
    gap, by_packet = longest_gap(container, stream), container.format.name in _BY_PACKET
    step = max(1, round(1 / ((stream.guessed_rate or 25) * (stream.time_base or 1))))
    last, shift = None, 0
    for packet in chain(packets(container, stream), [None]):
        for frame in decode(stream, packet):
            stated = frame.dts if by_packet else frame.pts
            if last is None:
                last = stated or 0
            elif stated is None:
                last += step
            elif -step < stated + shift - last <= gap:
                passed = max(1, stated + shift - last)
                last += passed
                step = passed if passed > 1 else step
            else:  # The clock was set anew.
                last += step
                shift = last - stated
            yield last, frame

"""Finding out which frames a video really has, and choosing among them."""

from __future__ import annotations

import math
from array import array
from contextlib import suppress
from itertools import accumulate
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from media._decoders.animation import is_webp, webp_timing
from media._decoders.container import damaged, decode, open_stream, packets, stamped_packets
from media._decoders.display import DisplayTransform, display_transform
from media._decoders.playback import longest_gap, may_jump, play
from media._decoders.video_peak import frame_bytes, video_peak, webp_peak
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, Policy, check_pixels

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.packet import Packet
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream


class VideoHeader(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """A clip's size as shown, length in seconds, mean frame rate and true number of frames.

    `peak_bytes` is the most memory that `decode_video` needs, beside the frames that it returns.
    The other fields are the index that it seeks with.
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
    peak_bytes: int = 0
    layout: DisplayTransform | None = None  # Says more than `quarter_turns`.
    in_order: bool = False  # The stamps are not the file's own, so there is nothing to seek by.


def probe_video(data: bytes, *, policy: Policy = DEFAULT_POLICY) -> VideoHeader:
    """Index a video and check it against the limits, decoding only a few keyframes.

    Frames are counted from the packets, because containers often state no count or a wrong one.
    If those have no usable times, the whole clip is decoded to count them.
    """
    if is_webp(data):
        return _probe_webp(data, policy)
    with open_stream(data, "video", policy) as (container, stream):
        check_pixels(stream.codec_context.width, stream.codec_context.height, "video", policy)
        stated = (container.duration or 0) / 1e6
        if stated > policy.max_video_seconds and not may_jump(container):
            _check_ending(data, stated, policy)
        scan = _Scan(stream, policy)
        if scan.read_packets(container):
            return scan.header(in_order=False)
    with open_stream(data, "video", policy) as (container, stream):
        scan = _Scan(stream, policy)
        for stamp, frame in play(container, stream):
            scan.look_at(frame)
            scan.add(stamp, frame.duration)
        scan.packet_size = min(len(data), scan.largest)
        return scan.header(in_order=True)


class _Scan:
    """What one pass over a stream finds."""

    def __init__(self, stream: VideoStream, policy: Policy) -> None:
        self._stream = stream
        self._policy = policy
        self._tick = float(stream.time_base or 0)
        self._shown, self._keys = array("q"), array("q")
        self._start, self._last, self._last_length = math.inf, -math.inf, 0
        self._first: VideoFrame | None = None
        self._key_size = 0
        self.largest = self.packet_size = 0

    def read_packets(self, container: InputContainer) -> bool:
        """Index the packets. Return whether their stamps tell the frames apart."""
        if container.format.name == "asf" and self._stream.codec_context.has_b_frames:
            return False  # FFmpeg guesses their display times, and badly.
        gap, clock = longest_gap(container, self._stream), None
        # Other formats may store no decoding times, and FFmpeg's guesses can waver.
        back = 0 if may_jump(container) else -1 / self._tick
        vp8 = self._stream.codec_context.name == "vp8"
        for packet in packets(container, self._stream):
            stamp = packet.pts = packet.dts if packet.pts is None else packet.pts
            if stamp is None:
                return False
            if packet.dts is not None:
                if clock is not None and not back <= packet.dts - clock <= gap:
                    return False
                clock = packet.dts
            self._sample(packet)
            if packet.is_keyframe:
                self._keys.append(stamp)
            # An edit list hides some frames, and VP8 marks those that are only referred to.
            if not packet.is_discard and not (vp8 and not memoryview(packet)[0] & 0x10):
                self.add(stamp, packet.duration)
        self._decode(None)
        # A stray frame that shares its moment with the next is not worth decoding everything for.
        return len(np.unique(self._shown)) >= 0.99 * len(self._shown)

    def _sample(self, packet: Packet[Any]) -> None:
        """Decode the first frame, and keyframes whose length hints that the frames have grown."""
        self.packet_size = max(self.packet_size, packet.size)
        record = packet.is_keyframe and packet.size > 1.25 * self._key_size
        if self._first is None:
            self._decode(packet)
        elif record:
            self._decode(None)
            self._stream.codec_context.flush_buffers()
            self._decode(packet)
        if record:
            self._key_size = packet.size

    def _decode(self, packet: Packet[Any] | None) -> None:
        for frame in decode(self._stream, packet):
            self.look_at(frame)

    def look_at(self, frame: VideoFrame) -> None:
        check_pixels(frame.width, frame.height, "video", self._policy)
        self._first = self._first or frame
        self.largest = max(self.largest, frame_bytes(frame))

    def add(self, stamp: int, length: int | None) -> None:
        self._shown.append(stamp)
        self._start = min(self._start, stamp)
        if stamp > self._last:
            self._last, self._last_length = stamp, length or 0
            _check_length((stamp - self._start) * self._tick, self._policy)

    def header(self, *, in_order: bool) -> VideoHeader:
        stream, first = self._stream, self._first
        if first is None or not self._shown:
            raise _undecodable(stream, self._policy)
        stamps = np.unique(self._shown)
        if not in_order and first.pts is not None and first.pts <= stamps[-1]:
            stamps = stamps[stamps >= first.pts]  # A cut clip may begin with unusable frames.
        duration, fps = _timing(stream, stamps, self._last_length)
        _check_length(duration, self._policy)
        layout = display_transform(first, stream.sample_aspect_ratio)
        width, height = layout.shown_size()
        check_pixels(width, height, "video", self._policy)
        codec, count = stream.codec_context.name, max(len(self._shown), len(self._keys))
        return VideoHeader(
            width=width,
            height=height,
            duration=duration,
            fps=fps,
            total_frames=len(stamps),
            quarter_turns=round(layout.degrees / 90) % 4,
            tick=self._tick,
            stamps=stamps,
            key_stamps=np.unique(self._keys),
            peak_bytes=video_peak(codec, first, self.largest, layout, count, self.packet_size),
            layout=layout,
            in_order=in_order,
        )


def _probe_webp(data: bytes, policy: Policy) -> VideoHeader:
    (width, height), lengths = webp_timing(data, policy)
    *starts, end = accumulate(lengths, initial=0)
    _check_length(end / 1000, policy)
    return VideoHeader(
        width=width,
        height=height,
        duration=end / 1000,
        fps=1000 * len(starts) / end,
        total_frames=len(starts),
        quarter_turns=0,
        tick=0.001,
        stamps=np.array(starts, np.int64),
        key_stamps=np.zeros(1, np.int64),
        peak_bytes=webp_peak(width, height, len(data)),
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

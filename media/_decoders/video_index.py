"""Indexing a video, which finds the frames that it really has, on a worker thread.

`frame_sampling` chooses frames from the index, and `video_seeking` uses it to reach them.
"""

from __future__ import annotations

import math
from array import array
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from media._decoders.animation import is_webp, webp_timing
from media._decoders.container import damaged, decode, open_stream, packets, timestamped_packets
from media._decoders.display import DisplayTransform, display_transform
from media._decoders.playback import clock_may_jump, max_gap_ticks, play
from media._decoders.video_peak import frame_bytes, video_peak, webp_peak
from media._errors import MediaError
from media._local_file import LocalFile, size_of
from media._policy import Policy, check_pixels

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.packet import Packet
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream

_VP8_SHOW_FRAME_BIT = 0x10


class VideoHeader(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """A clip's size as shown, duration in seconds, mean frame rate and true number of frames.

    `peak_bytes` is the peak memory that `decode_video` needs, beside the frames that it returns.
    The other fields are the index that it seeks with:

    - `quarter_turns` is the number of anticlockwise turns that make a stored frame upright.
    - `layout` is the whole transform from a stored frame to the shown one, and overrides that.
    - `tick` is the number of seconds in one unit of a timestamp.
    - `stamps` has the timestamp at which each frame is shown, in ascending order.
    - `key_stamps` has those of the keyframes, from which decoding can start.
    - `in_order` is true if the timestamps are not the file's own. There is then nothing to seek
      by, and the clip is decoded from its start.
    - `estimated` is true if only the two ends of a long file were read. `stamps` and `total_frames`
      then assume a constant frame rate, and `key_stamps` is incomplete.
    """

    width: int
    height: int
    duration: float
    fps: float
    total_frames: int
    quarter_turns: int
    tick: float
    stamps: NDArray[np.int64]
    key_stamps: NDArray[np.int64]
    peak_bytes: int = 0
    layout: DisplayTransform | None = None
    in_order: bool = False
    estimated: bool = False


def index_video(data: bytes | LocalFile, policy: Policy) -> VideoHeader:
    """Index a video and check it against the limits, decoding only a few keyframes.

    Frames are counted from the packets, because containers often state no count or a wrong one.
    If those have no usable times, the whole clip is decoded to count them.
    """
    if isinstance(data, bytes) and is_webp(data):
        return _probe_webp(data, policy)
    with open_stream(data, "video", policy) as (container, stream):
        builder = IndexBuilder(stream, policy)
        stated_seconds = (container.duration or 0) / 1e6
        if stated_seconds > policy.max_video_seconds and not clock_may_jump(container):
            _check_last_packets(data, stated_seconds, policy)
        has_usable_timestamps = builder.scan_packets(container)
        if has_usable_timestamps:
            return builder.header(in_order=False)
    with open_stream(data, "video", policy) as (container, stream):
        builder = IndexBuilder(stream, policy)
        builder.scan_frames(container, file_size=size_of(data))
        return builder.header(in_order=True)


class IndexBuilder:
    """A builder of a `VideoHeader` from one pass over a stream's packets or its decoded frames."""

    def __init__(self, stream: VideoStream, policy: Policy) -> None:
        check_pixels(stream.codec_context.width, stream.codec_context.height, "video", policy)
        self._stream = stream
        self._policy = policy
        self._tick = float(stream.time_base or 0)
        self._timestamps = array("q")
        self._keyframe_timestamps = array("q")
        self._min_timestamp = math.inf
        self._max_timestamp = -math.inf
        self._last_frame_ticks = 0
        self._first_frame: VideoFrame | None = None
        self._decoded_keyframe_bytes = 0  # This is the size of the last keyframe that was measured.
        self._max_frame_bytes = 0
        self._max_packet_bytes = 0

    def scan_packets(self, container: InputContainer, max_frames: float = math.inf) -> bool:
        """Index up to `max_frames` frames. Return whether their timestamps tell them apart."""
        if container.format.name == "asf" and self._stream.codec_context.has_b_frames:
            return False  # FFmpeg guesses their display times, and badly.
        max_dts_step = max_gap_ticks(container, self._stream)
        # Other formats may store no decoding times, and FFmpeg's guesses can waver.
        min_dts_step = 0 if clock_may_jump(container) else -1 / self._tick
        is_vp8 = self._stream.codec_context.name == "vp8"
        previous_dts = None
        for packet in packets(container, self._stream):
            if packet.pts is None:
                packet.pts = packet.dts
            timestamp = packet.pts
            if timestamp is None:
                return False
            if packet.dts is not None:
                if previous_dts is not None:
                    dts_step = packet.dts - previous_dts
                    if not min_dts_step <= dts_step <= max_dts_step:
                        return False
                previous_dts = packet.dts
            self._measure_packet(packet)
            if packet.is_keyframe:
                self._keyframe_timestamps.append(timestamp)
            if is_shown(packet, is_vp8):
                self._add_timestamp(timestamp, packet.duration)
            if len(self._timestamps) >= max_frames and self._first_frame is not None:
                # The packets that are left unread may be as large as a frame.
                self._max_packet_bytes = max(self._max_packet_bytes, self._max_frame_bytes)
                break
        self._decode_and_measure(None)
        # A stray frame that shares its moment with the next is not worth decoding everything for.
        return len(np.unique(self._timestamps)) >= 0.99 * len(self._timestamps)

    def scan_frames(self, container: InputContainer, file_size: int) -> None:
        """Index the stream by decoding all of it."""
        for timestamp, frame in play(container, self._stream):
            self._measure_frame(frame)
            self._add_timestamp(timestamp, frame.duration)
        # This pass sees no packets, so their size is estimated.
        self._max_packet_bytes = min(file_size, self._max_frame_bytes)

    def _measure_packet(self, packet: Packet[Any]) -> None:
        """Decode the first frame, and keyframes whose size hints that the frames have grown."""
        self._max_packet_bytes = max(self._max_packet_bytes, packet.size)
        has_grown = packet.is_keyframe and packet.size > 1.25 * self._decoded_keyframe_bytes
        if self._first_frame is None:
            self._decode_and_measure(packet)
        elif has_grown:
            self._decode_and_measure(None)
            self._stream.codec_context.flush_buffers()
            self._decode_and_measure(packet)
        if has_grown:
            self._decoded_keyframe_bytes = packet.size

    def _decode_and_measure(self, packet: Packet[Any] | None) -> None:
        for frame in decode(self._stream, packet):
            self._measure_frame(frame)

    def _measure_frame(self, frame: VideoFrame) -> None:
        check_pixels(frame.width, frame.height, "video", self._policy)
        if self._first_frame is None:
            self._first_frame = frame
        self._max_frame_bytes = max(self._max_frame_bytes, frame_bytes(frame))

    def _add_timestamp(self, timestamp: int, duration_ticks: int | None) -> None:
        """Record a shown frame, and refuse the clip as soon as it is too long."""
        self._timestamps.append(timestamp)
        self._min_timestamp = min(self._min_timestamp, timestamp)
        if timestamp > self._max_timestamp:
            self._max_timestamp = timestamp
            self._last_frame_ticks = duration_ticks or 0
            check_duration((timestamp - self._min_timestamp) * self._tick, self._policy)

    def header(self, *, in_order: bool) -> VideoHeader:
        """Return the header of the scanned clip, checked against the limits."""
        stream = self._stream
        first_frame = self._first_frame
        if first_frame is None or not self._timestamps:
            raise _undecodable(stream, self._policy)
        timestamps = np.unique(self._timestamps)
        if not in_order and first_frame.pts is not None and first_frame.pts <= timestamps[-1]:
            # A cut clip may begin with frames that cannot be decoded.
            timestamps = timestamps[timestamps >= first_frame.pts]
        duration, fps = duration_and_fps(stream, timestamps, self._last_frame_ticks)
        check_duration(duration, self._policy)
        transform = display_transform(first_frame, float(stream.sample_aspect_ratio or 0))
        width, height = transform.shown_size()
        check_pixels(width, height, "video", self._policy)
        peak_bytes = video_peak(
            codec=stream.codec_context.name,
            first_frame=first_frame,
            transform=transform,
            num_frames=max(len(self._timestamps), len(self._keyframe_timestamps)),
            max_frame_bytes=self._max_frame_bytes,
            max_packet_bytes=self._max_packet_bytes,
        )
        return VideoHeader(
            width=width,
            height=height,
            duration=duration,
            fps=fps,
            total_frames=len(timestamps),
            quarter_turns=round(transform.degrees / 90) % 4,
            tick=self._tick,
            stamps=timestamps,
            key_stamps=np.unique(self._keyframe_timestamps),
            peak_bytes=peak_bytes,
            layout=transform,
            in_order=in_order,
        )


def is_shown(packet: Packet[Any], is_vp8: bool) -> bool:
    """Say whether a player shows the packet's frame."""
    if packet.is_discard:  # An edit list hides it.
        return False
    if is_vp8:  # A frame without this bit is only referred to by others.
        return bool(memoryview(packet)[0] & _VP8_SHOW_FRAME_BIT)
    return True


def _probe_webp(data: bytes, policy: Policy) -> VideoHeader:
    """Index an animated WebP, whose ticks are milliseconds and whose one keyframe is the first."""
    (width, height), durations_ms = webp_timing(data, policy)
    *starts_ms, end_ms = accumulate(durations_ms, initial=0)
    check_duration(end_ms / 1000, policy)
    return VideoHeader(
        width=width,
        height=height,
        duration=end_ms / 1000,
        fps=1000 * len(starts_ms) / end_ms,
        total_frames=len(starts_ms),
        quarter_turns=0,
        tick=0.001,
        stamps=np.array(starts_ms, np.int64),
        key_stamps=np.zeros(1, np.int64),
        peak_bytes=webp_peak(width, height, len(data)),
    )


def duration_and_fps(
    stream: VideoStream, timestamps: NDArray[np.int64], last_frame_ticks: int
) -> tuple[float, float]:
    """Return the duration in seconds and the mean frame rate."""
    tick = float(stream.time_base or 0)
    num_frames = len(timestamps)
    span = (int(timestamps[-1]) - int(timestamps[0])) * tick
    stated_fps = float(stream.guessed_rate or 0)
    if stated_fps > 0 and num_frames > 1:
        # Timestamps are rounded to a tick, so the stated rate is more exact where the two agree.
        stated_span = (num_frames - 1) / stated_fps
        if abs(span - stated_span) < min(tick, 0.5 / stated_fps):
            return num_frames / stated_fps, stated_fps

    if last_frame_ticks > 0:
        last_frame_seconds = last_frame_ticks * tick
    elif num_frames > 1:
        last_frame_seconds = span / (num_frames - 1)
    elif stated_fps > 0:
        last_frame_seconds = 1 / stated_fps
    else:
        last_frame_seconds = 1.0
    duration = span + last_frame_seconds
    return duration, num_frames / duration


def _check_last_packets(data: bytes | LocalFile, stated_seconds: float, policy: Policy) -> None:
    """Refuse a clip whose last packets confirm an excessive duration, which spares a long scan."""
    import av

    with open_stream(data, "video", policy) as (container, stream), suppress(av.FFmpegError):
        tick = float(stream.time_base)
        start = stream.start_time or 0
        stated_end = start + int(stated_seconds / tick)
        container.seek(min(stated_end, 2**62), stream=stream)
        for timestamp, packet in timestamped_packets(container, stream):
            if not packet.is_discard:
                check_duration((timestamp - start) * tick, policy)


def check_duration(seconds: float, policy: Policy) -> None:
    """Refuse a video of this length if that is over the limit."""
    if seconds > policy.max_video_seconds:
        raise MediaError(
            f"the video is longer than the limit of {policy.max_video_seconds:g} s "
            "(max_video_seconds)"
        )


def _undecodable(stream: VideoStream, policy: Policy) -> MediaError:
    """Build the error for a stream that gave no frame."""
    if stream.codec_context.width:
        return damaged("video")
    # FFmpeg forgets the size of frames that it refused to allocate.
    return MediaError(
        f"the video is damaged, or its frames are over the limit of {policy.max_pixels:,} pixels "
        "(max_pixels)"
    )

"""Indexing a long local video without reading all of it, on a worker thread.

A full index takes a pass over every packet, which for a two-hour recording is gigabytes. So:

1. `estimate_header` reads the first and the last packets, and assumes that the frames between them
   are evenly spaced. That is enough to choose the moments to sample.
2. `index_around` seeks to each of those moments, and indexes the packets near it. `video_seeking`
   decodes by this partial index as it does by a full one, so the timestamps are the frames' own.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from media._decoders.container import MAX_PACKETS, open_stream, timestamped_packets
from media._decoders.video_index import (
    IndexBuilder,
    VideoHeader,
    check_duration,
    duration_and_fps,
    index_video,
    is_shown,
)
from media._decoders.video_peak import INDEX_BYTES_PER_FRAME
from media._local_file import LocalFile
from media._policy import Policy

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.packet import Packet
    from av.video.stream import VideoStream

# These formats have a table to seek by, and a clock that never jumps.
_SEEKABLE_FORMATS = ("mov", "matroska", "avi")
# A full index of a file within both of these takes only tens of milliseconds.
_MAX_SCANNED_BYTES = 64 * 2**20
_MAX_SCANNED_SECONDS = 300
_NUM_FIRST_FRAMES = 64
# No codec stores a frame after more than this many that are shown later than it.
_MAX_REORDERED_FRAMES = 16
_MIN_SEEK_SECONDS = 5  # A moment that is nearer than this is reached by reading on.


class _CannotSeek(Exception):
    """The container gives no keyframe at or before the time that it was asked for."""


def estimate_header(file: LocalFile, policy: Policy) -> VideoHeader | None:
    """Return an estimated header, or None if the file is short, or is not fit for seeking."""
    with open_stream(file, "video", policy) as (container, stream):
        stated_seconds = (container.duration or 0) / 1e6
        is_short = file.size <= _MAX_SCANNED_BYTES and stated_seconds <= _MAX_SCANNED_SECONDS
        is_seekable = container.format.name.split(",")[0] in _SEEKABLE_FORMATS
        if is_short or not is_seekable or stated_seconds <= 0:
            return None
        builder = IndexBuilder(stream, policy)
        if not builder.scan_packets(container, max_frames=_NUM_FIRST_FRAMES):
            return None
        opening = builder.header(in_order=False)
        first = int(opening.stamps[0])
        last_frame = _last_frame(container, stream, first + int(stated_seconds / opening.tick))
        if last_frame is None or last_frame[0] <= first:
            return None
        last, last_frame_ticks = last_frame

        mean_fps = float(stream.average_rate or opening.fps)
        num_intervals = max(1, round((last - first) * opening.tick * mean_fps))
        num_frames = min(num_intervals, last - first, MAX_PACKETS) + 1
        stamps = first + np.linspace(0, last - first, num_frames).round().astype(np.int64)
        duration, fps = duration_and_fps(stream, stamps, last_frame_ticks)
    check_duration(duration, policy)
    return replace(
        opening,
        duration=duration,
        fps=fps,
        total_frames=num_frames,
        stamps=stamps,
        peak_bytes=opening.peak_bytes + INDEX_BYTES_PER_FRAME * num_frames,
        estimated=True,
    )


def _last_frame(
    container: InputContainer, stream: VideoStream, stated_end: int
) -> tuple[int, int] | None:
    """Return the timestamp and the ticks of the last frame, or None if no seek reaches it."""
    import av

    try:
        container.seek(min(stated_end, 2**62), stream=stream)
    except av.FFmpegError:
        return None
    is_vp8 = stream.codec_context.name == "vp8"
    frames = (
        (timestamp, packet.duration or 0)
        for timestamp, packet in timestamped_packets(container, stream)
        if is_shown(packet, is_vp8)
    )
    return max(frames, default=None)


def index_around(
    data: bytes | LocalFile, header: VideoHeader, moments: Iterable[int], policy: Policy
) -> VideoHeader:
    """Return a true index of the frames around `moments`, which are ascending timestamps."""
    try:
        with open_stream(data, "video", policy) as (container, stream):
            scanner = _WindowScanner(container, stream, header)
            for moment in moments:
                scanner.scan_past(moment)
            return scanner.header()
    except _CannotSeek:
        return index_video(data, policy)


class _WindowScanner:
    """One pass over a stream's packets, which skips the stretches between the wanted moments."""

    def __init__(self, container: InputContainer, stream: VideoStream, header: VideoHeader) -> None:
        self._container = container
        self._stream = stream
        self._header = header
        self._is_vp8 = stream.codec_context.name == "vp8"
        self._first = int(header.stamps[0])
        self._packets = timestamped_packets(container, stream)
        self._timestamps = array("q", [self._first])
        self._keyframe_timestamps = array("q")
        self._latest_read = self._first
        self._latest_keyframe = self._first

    def scan_past(self, moment: int) -> None:
        """Index the frame that is shown at `moment`, and all that decoding it may need."""
        # Where keyframes are far apart, a short seek would land on packets that were read already.
        min_gap = max(
            _MIN_SEEK_SECONDS / self._header.tick, self._latest_read - self._latest_keyframe
        )
        if moment - self._latest_read > min_gap:
            keyframe = self._seek(moment)
            # A stream whose frames build up gradually is decoded from one keyframe earlier.
            if keyframe > self._first:
                self._seek(keyframe - 1)

        recent = self._timestamps[-_MAX_REORDERED_FRAMES - 1 :]
        num_later_frames = sum(1 for timestamp in recent if timestamp > moment)
        while num_later_frames <= _MAX_REORDERED_FRAMES:
            next_packet = next(self._packets, None)
            if next_packet is None:
                return
            timestamp, packet = next_packet
            self._add(timestamp, packet)
            if timestamp > moment:
                num_later_frames += 1

    def _add(self, timestamp: int, packet: Packet[Any]) -> None:
        self._latest_read = max(self._latest_read, timestamp)
        if packet.is_keyframe:
            self._keyframe_timestamps.append(timestamp)
            self._latest_keyframe = timestamp
        if timestamp >= self._first and is_shown(packet, self._is_vp8):
            self._timestamps.append(timestamp)

    def _seek(self, moment: int) -> int:
        """Move to a keyframe that is shown at or before `moment`, and return its timestamp.

        Some formats seek by the time of decoding, and so may land on one that is shown later.
        """
        target = moment
        step_back = max(1, round(0.5 / self._header.tick))
        while True:
            keyframes = (pair for pair in self._packets_from(target) if pair[1].is_keyframe)
            keyframe = next(keyframes, None)
            if keyframe is not None and keyframe[0] <= moment:
                self._packets = chain([keyframe], self._packets)
                return keyframe[0]
            if target <= self._first:
                raise _CannotSeek
            target = max(target - step_back, self._first)
            step_back *= 2

    def _packets_from(self, timestamp: int) -> Iterator[tuple[int, Packet[Any]]]:
        import av

        try:
            self._container.seek(timestamp, stream=self._stream)
        except av.FFmpegError:
            raise _CannotSeek from None
        self._packets = timestamped_packets(self._container, self._stream)
        return self._packets

    def header(self) -> VideoHeader:
        """Return the header with the scanned frames in place of the estimated ones."""
        stamps = np.unique(self._timestamps)
        return replace(
            self._header,
            total_frames=len(stamps),
            stamps=stamps,
            key_stamps=np.unique(self._keyframe_timestamps),
            estimated=False,
        )

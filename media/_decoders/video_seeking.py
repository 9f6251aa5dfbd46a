"""Finding a video's frames by its index while decoding few others, on a worker thread.

A frame can be decoded only by starting from a keyframe before it. The index in `VideoHeader` has
the timestamp of every frame and of every keyframe, so a frame's number gives the keyframe to start
from, and a decoded frame's timestamp gives its number.

For example, a clip has keyframes at frames 0, 30, 60 and 90, and frames 5, 10 and 70 are wanted:

1. Frame 5 needs keyframe 0, where the stream starts. Frames 0 to 5 are decoded.
2. Frame 10 needs keyframe 0 too, which has been passed. Decoding goes on with frames 6 to 10.
3. Frame 70 needs keyframe 60, which lies ahead. The reader seeks to it, and decodes 60 to 70.

Three things can go wrong in the third step:

- The seek misses keyframe 60. The file is opened again, and its packets are read in order. Those
  before the keyframe are dropped without being decoded.
- The first frame that comes out is 75, as in a stream whose frames build up gradually. The file is
  opened again, and decoding starts 1 keyframe earlier, and if need be 3, 7 and so on.
- Frame 70 is damaged. The next frame that decodes takes its place, or if there is none, the last
  one before it.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from media._decoders.container import decode, open_stream, timestamped_packets
from media._decoders.playback import lacks_display_times, play
from media._decoders.video_index import VideoHeader
from media._decoders.video_peak import check_growth
from media._local_file import LocalFile
from media._policy import Policy

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.packet import Packet
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream

_MAX_REORDERED_FRAMES = 16


class _SeekFailed(Exception):
    """The container went past the keyframe that it was asked for."""


class _StartedLate(Exception):
    """The decoder could not start from a keyframe in time for the wanted frame."""


def find_frames(
    data: bytes | LocalFile, header: VideoHeader, indices: Sequence[int], policy: Policy
) -> Generator[tuple[int, VideoFrame]]:
    """Yield at most one frame, with its true index, for each of `indices`, which must ascend."""
    wanted = deque(indices)
    last_yielded = -1
    substitute = None  # This is the latest unwanted frame since the last one that was yielded.
    may_seek = True
    num_extra_keyframes = 0
    while True:
        with open_stream(data, "video", policy) as (container, stream):
            frames: Iterator[tuple[int, VideoFrame]]
            if header.in_order:
                frames = enumerate(frame for _, frame in play(container, stream))
            else:
                reader = _SeekingReader(
                    container,
                    stream,
                    header,
                    may_seek=may_seek,
                    num_extra_keyframes=num_extra_keyframes,
                )
                frames = reader.frames_towards(wanted)
            try:
                for index, frame in frames:
                    check_growth(frame, header.peak_bytes)
                    if index < wanted[0]:
                        if index > last_yielded:
                            substitute = (index, frame)
                        continue
                    # This frame also stands in for the wanted ones before it that did not decode.
                    while wanted and wanted[0] <= index:
                        wanted.popleft()
                    last_yielded = index
                    substitute = None
                    yield index, frame
                    if not wanted:
                        return
            except _SeekFailed:
                may_seek = False
            except _StartedLate:
                num_extra_keyframes = 2 * num_extra_keyframes + 1
            else:
                if substitute is not None:  # The clip's end is damaged.
                    yield substitute
                return


class _SeekingReader:
    """One pass over a stream, which jumps ahead to the keyframe that the next wanted frame needs.

    It starts `num_extra_keyframes` before that one, for streams whose frames build up gradually.
    """

    def __init__(
        self,
        container: InputContainer,
        stream: VideoStream,
        header: VideoHeader,
        *,
        may_seek: bool,
        num_extra_keyframes: int,
    ) -> None:
        self._container = container
        self._stream = stream
        self._header = header
        # After a seek in a program stream, FFmpeg may give a frame its neighbour's timestamp.
        self._may_seek = may_seek and container.format.name != "mpeg"
        self._num_extra_keyframes = num_extra_keyframes
        self._packets = timestamped_packets(container, stream)
        # Timestamps that are in the packets' order wait in a heap. They are handed out again,
        # earliest first, as the frames leave the decoder.
        self._reassigns_timestamps = lacks_display_times(container, stream)
        self._pending_timestamps: list[int] = []
        self._num_timestamps_to_drop = 0
        # In other codecs, frames that are marked as unreferenced can still be needed.
        is_h264 = stream.codec_context.name == "h264"
        self._may_skip_frames = is_h264 and not self._reassigns_timestamps

    def frames_towards(self, wanted: deque[int]) -> Iterator[tuple[int, VideoFrame]]:
        """Yield decoded frames and their indices, heading for whatever is first in `wanted`.

        The caller removes indices from `wanted` as it gets their frames.
        """
        timestamps = self._header.stamps
        needed_timestamps = {int(timestamps[index]) for index in wanted}
        # The last frame but one stands in for the last, if that is damaged.
        needed_timestamps.update(timestamps[-2:].tolist())
        latest_read = int(timestamps[0])
        target_index = None
        keyframe_timestamp = latest_read
        awaits_first_frame = False  # It is true from a jump until the decoder gives a frame.
        while True:
            if wanted[0] != target_index:
                target_index = wanted[0]
                keyframe_timestamp = self._keyframe_for(target_index)
            if keyframe_timestamp > latest_read:
                awaits_first_frame = True
                next_packet = self._jump_to(keyframe_timestamp)
            else:
                next_packet = next(self._packets, None)

            packet = None  # At the end of the stream, this drains the decoder.
            if next_packet is not None:
                timestamp, packet = next_packet
                latest_read = max(latest_read, timestamp)
                is_needed = awaits_first_frame or timestamp in needed_timestamps
                self._prepare_for_packet(timestamp, is_needed)
            for index, frame in self._decode(packet):
                if awaits_first_frame and index > wanted[0]:
                    raise _StartedLate
                awaits_first_frame = False
                yield index, frame
            if packet is None:
                if awaits_first_frame:
                    raise _StartedLate
                return

    def _prepare_for_packet(self, timestamp: int, is_needed: bool) -> None:
        """Queue the packet's timestamp, and tell the decoder whether it may skip the frame."""
        if self._num_timestamps_to_drop:
            self._num_timestamps_to_drop -= 1
        elif self._reassigns_timestamps:
            heapq.heappush(self._pending_timestamps, timestamp)
        if self._may_skip_frames:
            self._stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"

    def _keyframe_for(self, index: int) -> int:
        """Return the timestamp from which to start decoding to get the frame at `index`."""
        timestamps = self._header.stamps
        keyframes = self._header.key_stamps
        # Never jump straight to the last frame: if that is damaged, the one before stands in.
        last_but_one = max(len(timestamps) - 2, 0)
        target = timestamps[min(index, last_but_one)]
        nearest_keyframe = int(np.searchsorted(keyframes, target, side="right")) - 1
        start_keyframe = nearest_keyframe - self._num_extra_keyframes
        if start_keyframe < 0:
            return int(timestamps[0])
        return int(keyframes[start_keyframe])

    def _jump_to(self, keyframe_timestamp: int) -> tuple[int, Packet[Any]] | None:
        """Return the timestamp and the packet of a keyframe, dropping the packets before it.

        Without seeking, this may return a later keyframe, or None if the stream ends first.
        """
        self._stream.codec_context.flush_buffers()
        self._pending_timestamps.clear()
        if self._may_seek:
            self._seek(keyframe_timestamp)
        for timestamp, packet in self._packets:
            if not packet.is_keyframe or timestamp < keyframe_timestamp:
                continue
            if self._may_seek and timestamp != keyframe_timestamp:
                raise _SeekFailed
            if self._reassigns_timestamps and self._stream.codec_context.has_b_frames:
                self._num_timestamps_to_drop = self._count_undecodable_after(packet)
            return timestamp, packet
        if self._may_seek:
            raise _SeekFailed
        return None

    def _seek(self, timestamp: int) -> None:
        import av

        try:
            self._container.seek(timestamp, stream=self._stream)
        except av.FFmpegError:
            raise _SeekFailed from None
        self._packets = timestamped_packets(self._container, self._stream)

    def _count_undecodable_after(self, keyframe: Packet[Any]) -> int:
        """Count the packets after a keyframe that give no frame, by decoding a few on trial.

        Such a packet needs frames from before the keyframe. Its timestamp must not be handed out.
        """
        lookahead = list(islice(self._packets, _MAX_REORDERED_FRAMES))
        self._packets = chain(lookahead, self._packets)
        trial_packets = [keyframe] + [packet for _, packet in lookahead]
        num_frames = sum(len(decode(self._stream, packet)) for packet in trial_packets)
        num_frames += len(decode(self._stream, None))
        self._stream.codec_context.flush_buffers()
        return len(trial_packets) - num_frames

    def _decode(self, packet: Packet[Any] | None) -> Iterator[tuple[int, VideoFrame]]:
        """Yield the frames that `packet` completes and that the index has, with their indices."""
        timestamps = self._header.stamps
        for frame in decode(self._stream, packet):
            if self._pending_timestamps:
                timestamp = heapq.heappop(self._pending_timestamps)
            else:
                timestamp = frame.pts
            if timestamp is None:
                continue
            index = int(np.searchsorted(timestamps, timestamp))
            if index < len(timestamps) and timestamps[index] == timestamp:
                yield index, frame

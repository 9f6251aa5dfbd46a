"""Decoding the sound that goes with a range of a video, on a worker thread."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from media._decoders.audio import decode_mono, frame_seconds
from media._decoders.container import decode_all, main_stream, open_stream
from media._decoders.decoded import Audio
from media._decoders.playback import MAX_GAP_SECONDS, clock_may_jump
from media._decoders.video_index import VideoHeader
from media._errors import MediaError
from media._local_file import LocalFile
from media._policy import DEFAULT_POLICY, Policy

if TYPE_CHECKING:
    from av.audio.frame import AudioFrame
    from av.audio.stream import AudioStream
    from av.container import InputContainer

# A codec needs some packets to settle, and a file may store the sound ahead of its frames.
_PREROLL_SECONDS = 2


def decode_sound_track(
    data: bytes | LocalFile,
    header: VideoHeader,
    start: float,
    end: float,
    sample_rate: int,
    *,
    policy: Policy = DEFAULT_POLICY,
) -> Audio:
    """Decode a video's audio track from `start` to `end`, as `decode_audio` decodes all of it.

    Both are in seconds from the video's first frame. Only this range counts against the limit on
    the length of audio. If the track covers a part of the range, the result is that part.
    """
    origin = int(header.stamps[0]) * header.tick
    track = _TrackRange(data, header, origin + start, origin + end, policy)
    samples = decode_mono(track.frames, sample_rate, policy)
    # The first and the last frame may reach beyond the range.
    first_sample = max(0, round((origin + start - track.first_frame_time) * sample_rate))
    last_sample = round((origin + end - track.first_frame_time) * sample_rate)
    samples = samples[first_sample:last_sample]
    if not len(samples):
        raise MediaError(f"the video has no sound from {start:g} s to {end:g} s")
    return Audio(samples, sample_rate)


class _TrackRange:
    """The audio frames that overlap a range of the file's own clock, which is in seconds."""

    def __init__(
        self, data: bytes | LocalFile, header: VideoHeader, start: float, end: float, policy: Policy
    ) -> None:
        self._data = data
        self._header = header
        self._start = start
        self._end = end
        self._policy = policy
        self.first_frame_time = start  # It is known once `frames` has yielded.

    def frames(self) -> Generator[AudioFrame]:
        """Open the file, and yield the frames."""
        with open_stream(self._data, "audio", self._policy) as (container, stream):
            is_first = True
            for time, frame in self._timed_frames(container, stream):
                if time >= self._end:
                    return
                if time + frame_seconds(frame) <= self._start:
                    continue
                if is_first:
                    self.first_frame_time = time
                    is_first = False
                yield frame

    def _timed_frames(
        self, container: InputContainer, stream: AudioStream
    ) -> Iterator[tuple[float, AudioFrame]]:
        """Yield frames with their times, from somewhere before the range.

        Joined recordings are read from their start, and time runs on across each jump of their
        clock, as it does for their video.
        """
        clock_jumps = self._header.in_order and clock_may_jump(container)
        if not clock_jumps:
            self._seek(container)
        next_time = None
        clock_offset = 0.0
        for frame in decode_all(container, stream):
            time = next_time or 0.0
            if frame.time is not None:
                gap = frame.time + clock_offset - time
                is_jump = not -frame_seconds(frame) < gap <= MAX_GAP_SECONDS
                if clock_jumps and is_jump and next_time is not None:
                    clock_offset = time - frame.time
                time = frame.time + clock_offset
            yield time, frame
            next_time = time + frame_seconds(frame)

    def _seek(self, container: InputContainer) -> None:
        """Seek by the video track, as Matroska's table often lists no other."""
        import av

        video = main_stream(container, "video")
        target = int((self._start - _PREROLL_SECONDS) / video.time_base)
        if target <= (video.start_time or 0):
            return
        video.discard = av.stream.Discard.default  # The demuxer waits for the video's keyframe.
        with suppress(av.FFmpegError):  # The track is then read from its start.
            container.seek(target, stream=video)

"""Measuring and decoding a range of an audio file or of a video's sound, on a worker thread."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from media._decoders.audio import AudioHeader, decode_mono, frame_seconds, within_limit
from media._decoders.container import damaged, decode_all, open_stream, streams_of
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
_OGG_STREAM_START = b"OggS\0\2"


def probe_audio_range(
    data: bytes | LocalFile, start: float, end: float, *, policy: Policy = DEFAULT_POLICY
) -> AudioHeader:
    """Measure how much of the range from `start` to `end` the audio covers, by decoding it."""
    track = _audio_range(data, start, end, policy)
    with closing(track.frames()) as frames:
        for _ in within_limit(frames, policy):
            pass
    if track.last_frame_end <= track.start:
        raise _no_sound("file", start, end)
    if track.last_frame_end >= track.end:
        return AudioHeader(end - start)
    return AudioHeader(track.last_frame_end - track.start)


def decode_audio_range(
    data: bytes | LocalFile,
    start: float,
    end: float,
    sample_rate: int,
    *,
    policy: Policy = DEFAULT_POLICY,
) -> Audio:
    """Decode audio from `start` to `end`, which are in seconds from its first sample.

    Only this range counts against the limit on the length of audio.
    """
    samples = _audio_range(data, start, end, policy).decode(sample_rate)
    if not len(samples):
        raise _no_sound("file", start, end)
    return Audio(samples, sample_rate)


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
    track = _TrackRange(data, origin + start, origin + end, policy, header.in_order)
    samples = track.decode(sample_rate)
    if not len(samples):
        raise _no_sound("video", start, end)
    return Audio(samples, sample_rate)


def _audio_range(data: bytes | LocalFile, start: float, end: float, policy: Policy) -> _TrackRange:
    """Return the range whose times count from the first sample that a decoder gives."""
    with open_stream(data, "audio", policy) as (container, stream):
        first_frame = next(decode_all(container, stream), None)
        if first_frame is None:
            raise damaged("audio")
        origin = first_frame.time or 0.0
    return _TrackRange(data, origin + start, origin + end, policy, may_be_joined=True)


def _is_chained_ogg(data: bytes | LocalFile) -> bool:
    """Say whether a further Ogg stream starts within the file, as in a recording of a broadcast."""
    if isinstance(data, LocalFile) or not data.startswith(_OGG_STREAM_START):
        return False
    return data.find(_OGG_STREAM_START, 1) != -1


def _no_sound(kind: str, start: float, end: float) -> MediaError:
    until = "on" if end == math.inf else f"to {end:g} s"
    return MediaError(f"the {kind} has no sound from {start:g} s {until}")


class _TrackRange:
    """The audio frames that overlap a range of the file's own clock, which is in seconds."""

    def __init__(
        self, data: bytes | LocalFile, start: float, end: float, policy: Policy, may_be_joined: bool
    ) -> None:
        self.start = start
        self.end = end
        self._data = data
        self._policy = policy
        self._may_be_joined = may_be_joined
        # These are known once `frames` has yielded.
        self.first_frame_time = start
        self.last_frame_end = start

    def decode(self, sample_rate: int) -> NDArray[np.float32]:
        """Return the mono samples of the range."""
        samples = decode_mono(self.frames, sample_rate, self._policy)
        # The first and the last frame may reach beyond the range.
        first_sample = max(0, round((self.start - self.first_frame_time) * sample_rate))
        last_sample = round(min(len(samples), (self.end - self.first_frame_time) * sample_rate))
        return samples[first_sample:last_sample]

    def frames(self) -> Generator[AudioFrame]:
        """Open the file, and yield the frames."""
        with open_stream(self._data, "audio", self._policy) as (container, stream):
            is_first = True
            for time, frame in self._timed_frames(container, stream):
                if time >= self.end:
                    return
                frame_end = time + frame_seconds(frame)
                if frame_end <= self.start:
                    continue
                if is_first:
                    self.first_frame_time = time
                    is_first = False
                self.last_frame_end = frame_end
                yield frame

    def _timed_frames(
        self, container: InputContainer, stream: AudioStream
    ) -> Iterator[tuple[float, AudioFrame]]:
        """Yield frames with their times, from somewhere before the range.

        Joined recordings are read from their start, and time runs on across each jump of their
        clock, as it does for their video.
        """
        clock_jumps = self._may_be_joined and (
            clock_may_jump(container) or _is_chained_ogg(self._data)
        )
        if not clock_jumps:
            self._seek(container, stream)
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

    def _seek(self, container: InputContainer, audio: AudioStream) -> None:
        """Seek by the video track if there is one, as Matroska's table often lists no other."""
        import av

        videos = [stream for stream in streams_of(container, "video") if stream.time_base]
        stream = videos[0] if videos else audio
        target = int((self.start - _PREROLL_SECONDS) / stream.time_base)
        if target <= (stream.start_time or 0):
            return
        stream.discard = av.stream.Discard.default  # The demuxer waits for the video's keyframe.
        with suppress(av.FFmpegError):  # The track is then read from its start.
            container.seek(target, stream=stream)

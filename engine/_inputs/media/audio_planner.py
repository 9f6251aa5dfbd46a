"""Plans an audio clip, or a video's sound track, from its header. It runs in a media worker."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import media
from engine._inputs.chat.time_ranges import TimeRange
from engine._inputs.media.frame_grid import clip_range
from engine._inputs.media.plan import Recipe
from engine._inputs.media.video_headers import VideoFile, file_identity
from engine._models.families.processors import AudioProcessor, Processed

_SCRATCH_BYTES_PER_SAMPLE = 8
_WAV_FLOAT_FORMAT = 3


def plan_audio(source: Any, processor: AudioProcessor, policy: media.Policy) -> Recipe:
    """Plan all the audio in a file, or a Python caller's samples."""
    data = _as_file(source)
    seconds = media.probe_audio(data, policy=policy).duration
    decode = partial(media.decode_audio, data, policy=policy)
    return _recipe(file_identity(data), seconds, decode, processor)


def plan_audio_range(
    source: Any, time_range: TimeRange, processor: AudioProcessor, policy: media.Policy
) -> Recipe:
    """Plan a range of what `plan_audio` would plan whole."""
    data = _as_file(source)
    start = time_range.start
    seconds = media.probe_audio_range(data, start, time_range.end, policy=policy).duration
    end = min(time_range.end, start + seconds)
    decode = partial(media.decode_audio_range, data, start, end, policy=policy)
    return _recipe((file_identity(data), "audio range", start, end), seconds, decode, processor)


def plan_sound_track(
    file: VideoFile,
    header: media.VideoHeader,
    time_range: TimeRange | None,
    processor: AudioProcessor,
    policy: media.Policy,
) -> Recipe:
    """Plan the audio of a video file, or of a range of it."""
    heard = clip_range(time_range or TimeRange(), header)
    seconds = heard.end - heard.start
    if time_range is None and not header.estimated:  # The whole track may outlast the frames.
        processor.cost(seconds)  # This refuses a video that is too long, before its track is read.
        return plan_audio(file, processor, policy)
    decode = partial(media.decode_sound_track, file, header, heard.start, heard.end, policy=policy)
    return _recipe((file_identity(file), heard.start, heard.end), seconds, decode, processor)


def _recipe(
    content: object, seconds: float, decode: Callable[[int], media.Audio], processor: AudioProcessor
) -> Recipe:
    """Return the recipe for a clip of this length, which `decode` gives at any sample rate."""
    sample_rate = processor.sample_rate

    def process() -> Processed:
        return processor.process(decode(sample_rate).samples)

    return Recipe(
        content=content,
        cost=processor.cost(seconds),
        scratch_bytes=int(seconds * sample_rate) * _SCRATCH_BYTES_PER_SAMPLE,
        process=process,
    )


def _as_file(source: Any) -> VideoFile:
    """Return a caller's samples as a file, so that they are checked and resampled as files are."""
    if isinstance(source, VideoFile):
        return source
    try:
        if isinstance(source, media.Audio):
            source = (source.samples, source.sample_rate)
        samples, sample_rate = source
        samples = np.asarray(samples)
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise ValueError
        data = samples.astype("<f4").tobytes()
        return _wav_header(len(data), sample_rate) + data
    except (TypeError, ValueError, struct.error):
        message = "audio is a URL, a path, bytes, or a pair of mono float samples and their rate"
        raise media.MediaError(message) from None


def _wav_header(num_bytes: int, sample_rate: int) -> bytes:
    """Return the header of a WAV file with one channel of 32-bit floats."""
    riff = struct.pack("<4sI4s", b"RIFF", 36 + num_bytes, b"WAVE")
    # The fields are the format, channels, rate, bytes a second, bytes a frame, and bits a sample.
    layout = struct.pack("<HHIIHH", _WAV_FLOAT_FORMAT, 1, sample_rate, 4 * sample_rate, 4, 32)
    format_chunk = struct.pack("<4sI", b"fmt ", len(layout)) + layout
    return riff + format_chunk + struct.pack("<4sI", b"data", num_bytes)

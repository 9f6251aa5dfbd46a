import io
import math
import struct
import wave

import numpy as np
import pytest

from media import (
    MediaError,
    Policy,
    decode_audio,
    decode_audio_range,
    probe_audio,
    probe_audio_range,
)
from tests.media.samples import make_audio, make_image, make_video

KINDS = {
    "wav": {},
    "stereo 48 kHz": {"rate": 48000, "layout": "stereo"},
    "8 kHz": {"rate": 8000},
    "8-bit": {"codec": "pcm_u8"},
    "24-bit": {"codec": "pcm_s24le", "rate": 44100},
    "float": {"codec": "pcm_f32le"},
    "7.1": {"layout": "7.1"},
    "mp3": {"format": "mp3", "rate": 44100, "layout": "stereo"},
    "flac": {"format": "flac", "rate": 44100},
    "ogg opus": {"format": "ogg", "rate": 48000},
    "ogg vorbis": {
        "format": "ogg",
        "codec": "vorbis",
        "rate": 44100,
        "layout": "stereo",
        "options": {"strict": "experimental"},
    },
    "m4a": {"format": "ipod", "rate": 44100},
    "aac": {"format": "adts", "rate": 44100},
    "webm": {"format": "webm", "rate": 48000},
    "aiff": {"format": "aiff"},
}


def pitch(audio):
    return np.abs(np.fft.rfft(audio.samples)).argmax() * audio.sample_rate / len(audio.samples)


@pytest.mark.parametrize("kind", KINDS)
def test_mono_at_the_models_rate_with_the_same_length_pitch_and_level(kind):
    data = make_audio(1.0, **KINDS[kind])
    audio = decode_audio(data, 16000)
    assert (audio.sample_rate, audio.samples.dtype, audio.samples.ndim) == (16000, np.float32, 1)
    padding = 0.06 if KINDS[kind].get("format") not in (None, "flac", "aiff") else 1e-4
    assert len(audio.samples) / 16000 == pytest.approx(1, abs=padding)
    assert probe_audio(data).duration == pytest.approx(1, abs=padding)
    assert pitch(audio) == pytest.approx(440, abs=2)
    assert audio.samples[2000:-2000].std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


@pytest.mark.parametrize(("gains", "heard"), [((0.9, -1), 1), ((1, 0), 0.5), ((1, -0.2), 0.4)])
def test_channels_are_averaged_unless_they_cancel(gains, heard):
    tone = np.sin(np.arange(16000) / 5) * 2**14
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, 16000, 0, "NONE", ""))
        writer.writeframes(np.outer(tone, gains).astype("<i2").tobytes())
    peak = decode_audio(file.getvalue(), 16000).samples.max()
    assert peak == pytest.approx(heard / 2, rel=0.01)


def test_audio_track_of_a_video():
    assert pitch(decode_audio(make_video(10, audio=True), 24000)) == pytest.approx(440, abs=2)


def test_format_may_change_midway():
    first = make_audio(1, format="adts", rate=44100, layout="stereo")
    audio = decode_audio(first + make_audio(1, format="adts", rate=44100), 16000)
    assert len(audio.samples) / 16000 == pytest.approx(2, abs=0.15)


def test_streamed_wav_that_states_no_length():
    data = bytearray(make_audio(1))
    struct.pack_into("<I", data, data.index(b"data") + 4, 0xFFFFFFFF)
    assert probe_audio(bytes(data)).duration == pytest.approx(1)


def test_samples_that_are_not_numbers_become_silence():
    data = make_audio(0.1, codec="pcm_f32le")[:-8] + struct.pack("<ff", np.nan, np.inf)
    assert decode_audio(data, 16000).samples[-2:].tolist() == [0, 0]


@pytest.mark.parametrize("function", [probe_audio, lambda data: decode_audio(data, 16000)])
def test_empty_and_other_files_are_named(function):
    for data, cause in [
        (b"", "empty"),
        (make_audio(0), "empty"),
        (b"%PDF-1.4\n", "PDF"),
        (make_image(), "image"),
        (make_video(2), "no audio track"),
    ]:
        with pytest.raises(MediaError, match=cause):
            function(data)


def test_length_limit_is_exact():
    data, exact, short = make_audio(2), Policy(max_audio_seconds=2), Policy(max_audio_seconds=1.99)
    assert probe_audio(data, policy=exact).duration == pytest.approx(2)
    assert len(decode_audio(data, 8000, policy=exact).samples) == 16000
    with pytest.raises(MediaError, match="max_audio_seconds"):
        probe_audio(data, policy=short)
    with pytest.raises(MediaError, match="max_audio_seconds"):
        decode_audio(data, 8000, policy=short)


def test_absurd_sample_rate_is_refused_before_resampling():
    with pytest.raises(MediaError, match="2 Hz"):
        decode_audio(make_audio(100, rate=2), 16000)


@pytest.mark.parametrize("kind", KINDS)
def test_a_range_is_that_part_of_the_whole(kind):
    options = KINDS[kind]
    if kind == "mp3":  # The encoder fails on a stereo tone of this length at 44.1 kHz.
        options = options | {"rate": 48000}
    data = make_audio(8.0, **options)
    whole = decode_audio(data, 16000).samples
    policy = Policy(max_audio_seconds=3)
    for start, end in [(0, 1), (5.0125, 6.5), (6, math.inf)]:
        expected = whole[round(start * 16000) : round(min(end, 9) * 16000)]
        heard = decode_audio_range(data, start, end, 16000, policy=policy).samples
        assert len(heard) == pytest.approx(len(expected), abs=32)  # Matroska counts milliseconds.
        seconds = probe_audio_range(data, start, end, policy=policy).duration
        assert seconds == pytest.approx(len(expected) / 16000, abs=0.002)
        if kind != "webm":
            np.testing.assert_allclose(heard[100:8000], expected[100:8000], atol=0.1)
    with pytest.raises(MediaError, match="max_audio_seconds"):
        probe_audio_range(data, 1, math.inf, policy=policy)
    with pytest.raises(MediaError, match="no sound from 9 s to 10 s"):
        probe_audio_range(data, 9, 10)


def test_time_runs_on_through_a_chained_ogg():
    data = b"".join(make_audio(3.0, **KINDS["ogg opus"]) for _ in range(3))
    assert probe_audio_range(data, 7, math.inf).duration == pytest.approx(2, abs=0.05)
    heard = decode_audio_range(data, 2, 7, 16000).samples
    assert len(heard) / 16000 == pytest.approx(5, abs=0.05)

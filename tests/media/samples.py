"""Builders of test inputs: images, video, sound and data URIs."""

import base64
import io
import os
import struct
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

VIDEO_CODECS = {
    "mp4": "libx264",
    "mov": "libx264",
    "matroska": "libx264",
    "mpegts": "libx264",
    "webm": "libvpx",
    "avi": "mpeg4",
    "gif": "gif",
}
AUDIO_CODECS = {
    "wav": "pcm_s16le",
    "mp3": "libmp3lame",
    "flac": "flac",
    "ogg": "libopus",
    "ipod": "aac",  # M4A
    "adts": "aac",
    "webm": "libopus",
    "aiff": "pcm_s16be",
}
_BITS = 8


def public_files(pattern):
    """Return the files matching `pattern` under FOVEAL_TEST_MEDIA, or skip the test."""
    if not (folder := os.environ.get("FOVEAL_TEST_MEDIA")):
        pytest.skip("FOVEAL_TEST_MEDIA is not set")
    files = sorted(Path(folder).glob(pattern))
    assert files, f"nothing matches {pattern}"
    return files


def data_uri(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def scene(width=64, height=48):
    """A picture with red, green, blue and yellow quarters, so that every turn and flip shows."""
    pixels = np.empty((height, width, 3), np.uint8)
    x, y = width // 2, height // 2
    pixels[:y, :x], pixels[:y, x:] = (200, 40, 40), (40, 200, 40)
    pixels[y:, :x], pixels[y:, x:] = (40, 40, 200), (220, 220, 40)
    return Image.fromarray(pixels)


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    if format == "HEIC":
        import pillow_heif

        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, format, **options)
    return file.getvalue()


def make_image(width=64, height=48, format="PNG", **options):
    """The encoded `scene`."""
    return encode(scene(width, height), format, **options)


def make_png(width, height, rows=b"", *, depth=8, colour_type=2, key=None):
    """A PNG written by hand, for layouts that Pillow cannot save and sizes with no pixels."""
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))]
    if key is not None:
        chunks.append((b"tRNS", struct.pack(f">{len(key)}H", *key)))
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks
    )


def numbered_frame(number, width, height):
    """A frame whose top half shows `number` in binary, above a red left and a blue right."""
    pixels = np.zeros((height, width, 3), np.uint8)
    bits = (number >> (np.arange(width) * _BITS // width)) & 1
    pixels[: height // 2] = (bits * 255)[:, None]
    pixels[height // 2 :, : width // 2, 0] = pixels[height // 2 :, width // 2 :, 2] = 255
    return pixels


def frame_number(pixels):
    """Read back the number (modulo 256) in a `numbered_frame`."""
    height, width, _ = pixels.shape
    columns = (2 * np.arange(_BITS) + 1) * width // (2 * _BITS)
    return sum(1 << bit for bit, x in enumerate(columns) if pixels[height // 4, x, 1] > 127)


def make_video(
    frames=30,
    *,
    fps=10,
    size=(64, 48),
    format="mp4",
    codec=None,
    keyframe_every=10,
    times=None,
    rotation=0,
    sound=False,
    ruined=(),
    dropped=(),
    options=None,
    muxer_options=None,
):
    """A clip of `numbered_frame`s.

    `times` gives each frame's time in milliseconds, in place of `frames` and `fps`. The packets
    numbered in `ruined` are overwritten, and those in `dropped` are left out.
    """
    codec = codec or VIDEO_CODECS[format]
    file = io.BytesIO()
    with av.open(file, "w", format=format, container_options=muxer_options or {}) as container:
        stream = container.add_stream(codec, rate=fps)
        stream.width, stream.height = size
        odd = size[0] % 2 or size[1] % 2
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(
            codec, "yuv444p" if odd and codec == "libx264" else "yuv420p"
        )
        stream.codec_context.gop_size = keyframe_every
        stream.codec_context.thread_count = 1
        tick = stream.codec_context.time_base = Fraction(1, 1000 if times else fps)
        # Fixed B-frames, so that packets are stored out of display order as in real files.
        defaults = {"x264-params": "scenecut=0:b-adapt=0:bframes=3"} if codec == "libx264" else {}
        stream.options = defaults | (options or {})
        if rotation:
            stream.set_display_rotation(rotation)
        track = container.add_stream("aac", rate=16000, layout="mono") if sound else None
        packets = []
        for number, stamp in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number, *size))
            frame.pts, frame.time_base = stamp, tick
            packets += stream.encode(frame)
        for number, packet in enumerate(packets + stream.encode()):
            if number in ruined:
                packet.update(b"\x7f" * packet.size)
            if number not in dropped:
                container.mux(packet)
        if track is not None:
            _write_tone(container, track, frames / fps, 16000, "mono")
    return file.getvalue()


def make_audio(seconds=1.0, *, rate=16000, layout="mono", format="wav", codec=None, options=None):
    """A 440 Hz tone of amplitude 0.5 on every channel."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec or AUDIO_CODECS[format], rate=rate, layout=layout)
        stream.options = options or {}
        container.start_encoding()
        _write_tone(container, stream, seconds, rate, layout)
    return file.getvalue()


def _write_tone(container, stream, seconds, rate, layout):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)
    if tone.size:
        packed = np.repeat(tone, av.AudioLayout(layout).nb_channels).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(packed[None], format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
    container.mux(stream.encode())

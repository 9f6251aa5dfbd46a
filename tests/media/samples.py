"""Builders of test inputs: images, video, audio and data URIs."""

import base64
import io
import os
import struct
import zlib
from fractions import Fraction
from itertools import accumulate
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
    "asf": "wmv2",
    "flv": "flv",
    "mpeg": "mpeg2video",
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
    """An image with red, green, blue and yellow quarters, so that every turn and flip shows."""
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
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def make_tiff(
    samples, *, order="<", bits=None, planar=False, tile=None, rows=7, predictor=None, tags=None
):
    """A TIFF written by hand from HxWxC samples. It is compressed if it has a `predictor`."""
    height, width, count = samples.shape
    across, down = (tile, tile) if tile else (width, rows)
    if tile:
        samples = np.pad(samples, [(0, -height % tile), (0, -width % tile), (0, 0)], "edge")
    pieces = [
        _tiff_piece(plane[y : y + down, x : x + across], order, bits, predictor)
        for plane in (np.split(samples, count, axis=2) if planar else [samples])
        for y in range(0, height, down)
        for x in range(0, width, across)
    ]
    *starts, end = accumulate(map(len, pieces), initial=8)
    lengths = list(map(len, pieces))
    fields = {
        256: [width],
        257: [height],
        258: [bits or 8 * samples.itemsize] * count,
        259: [8 if predictor else 1],
        262: [2 if count > 2 else 1],
        277: [count],
        284: [1 + planar],
        317: [predictor or 1],
        339: [" uif".index(samples.dtype.kind)] * count,
        **({338: [2]} if count in (2, 4) else {}),
        **({322: [tile], 323: [tile], 324: starts, 325: lengths} if tile else {}),
        **({} if tile else {273: starts, 278: [rows], 279: lengths}),
        **(tags or {}),
    }
    fields = {tag: values for tag, values in sorted(fields.items()) if values}
    table, lists = struct.pack(f"{order}H", len(fields)), b""
    for tag, values in fields.items():
        inline = values[0] if len(values) == 1 else end + len(lists)
        table += struct.pack(f"{order}HHII", tag, 4, len(values), inline)
        lists += struct.pack(f"{order}{len(values)}I", *values)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, end + len(lists))
    return b"".join([head, *pieces, lists, table, bytes(4)])


def _tiff_piece(samples, order, bits, predictor):
    height, _, count = samples.shape
    if bits:
        digits = (samples[..., None] >> np.arange(bits)[::-1]) & 1
        stored = np.packbits(digits.reshape(height, -1), axis=1)
    elif predictor == 3:
        big = samples.astype(samples.dtype.newbyteorder(">"), "C").view(np.uint8)
        planes = big.reshape(height, -1, samples.itemsize).swapaxes(1, 2).reshape(height, -1, count)
        stored = np.diff(planes, axis=1, prepend=np.uint8(0))
    else:
        words = samples.view(f"u{samples.itemsize}")
        if predictor == 2:
            words = np.diff(words, axis=1, prepend=words.dtype.type(0))
        stored = words.astype(f"{order}u{samples.itemsize}")
    return zlib.compress(stored.tobytes(), 1) if predictor else stored.tobytes()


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
    audio=False,
    ruined=(),
    dropped=(),
    options=None,
    muxer_options=None,
    prepare=None,
    restamp=None,
):
    """A clip of `numbered_frame`s.

    `times` gives each frame's time in milliseconds, in place of `frames` and `fps`. The packets
    numbered in `ruined` are overwritten, and those in `dropped` are left out. `prepare` may change
    the stream, and `restamp` each packet.
    """
    codec = codec or VIDEO_CODECS[format]
    file = io.BytesIO()
    with av.open(file, "w", format=format, container_options=muxer_options or {}) as container:
        stream = container.add_stream(codec, rate=fps)
        stream.codec_context.width, stream.codec_context.height = size
        odd = size[0] % 2 or size[1] % 2
        stream.codec_context.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(
            codec, "yuv444p" if odd and codec == "libx264" else "yuv420p"
        )
        stream.codec_context.gop_size = keyframe_every
        stream.codec_context.thread_count = 1
        tick = stream.codec_context.time_base = Fraction(1, 1000 if times else fps)
        # Fixed B-frames, so that packets are stored out of display order as in real files.
        defaults = {"x264-params": "scenecut=0:b-adapt=0:bframes=3"} if codec == "libx264" else {}
        stream.codec_context.options = defaults | (options or {})
        if rotation:
            stream.set_display_rotation(rotation)
        if prepare:
            prepare(stream)
        track = container.add_stream("aac", rate=16000, layout="mono") if audio else None
        packets = []
        for number, stamp in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number, *size))
            frame.pts, frame.time_base = stamp, tick
            packets += stream.encode(frame)
        for number, packet in enumerate(packets + stream.encode()):
            if number in ruined:
                packet.update(b"\x7f" * packet.size)
            if restamp:
                restamp(packet)
            if number not in dropped:
                container.mux(packet)
        if track is not None:
            _write_tone(container, track, frames / fps, 16000, "mono")
    return file.getvalue()


def with_sound_track(video, samples, format="mp4", codec="aac", rate=16000):
    """The clip with these mono float samples as its audio, interleaved as in a recording."""
    file = io.BytesIO()
    with av.open(io.BytesIO(video)) as source, av.open(file, "w", format=format) as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        track = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        packets = [*track.encode(frame), *track.encode()]
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                packets.append(packet)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def make_hdr_video(transfer, colours, stripe=(32, 64)):
    """One 10-bit BT.2020 frame with a stripe for each linear sRGB colour. 1 is paper white."""
    to_2020 = [[0.6274, 0.0691, 0.0164], [0.3293, 0.9195, 0.0880], [0.0433, 0.0114, 0.8956]]
    light = np.array(colours) @ to_2020
    if transfer == "hlg":
        light *= 0.2649
        upper = 0.17883277 * np.log(abs(12 * light - 0.28466892)) + 0.55991073
        signal = np.where(light <= 1 / 12, np.sqrt(3 * light), upper)
    else:
        light = (light * 203 / 10000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * light) / (1 + 18.6875 * light)) ** 78.84375
    luma = signal @ [0.2627, 0.6780, 0.0593]
    blue, red = (signal[:, 2] - luma) / 1.8814, (signal[:, 0] - luma) / 1.4746
    width, height = stripe[0] * len(colours), stripe[1]
    frame = av.VideoFrame(width, height, "yuv420p10le")
    planes = (64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red)
    for plane, levels in zip(frame.planes, planes, strict=True):
        row = np.resize(np.repeat(levels, plane.width // len(colours)), plane.line_size // 2)
        plane.update(np.tile(row.round().astype("<u2"), plane.height))
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 10, {"preset": "ultrafast", "qp": "4"})
        stream.codec_context.width, stream.codec_context.height = width, height
        stream.codec_context.pix_fmt = "yuv420p10le"
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_range = 9, 9, 1
        codec.color_trc = {"hlg": 18, "pq": 16}[transfer]
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def make_animation(frames, duration=100, **options):
    """An animated WebP of the given arrays."""
    first, *rest = map(Image.fromarray, frames)
    options = {"lossless": True, "method": 0, **options}
    return encode(first, "WEBP", save_all=True, append_images=rest, duration=duration, **options)


def make_audio(seconds=1.0, *, rate=16000, layout="mono", format="wav", codec=None, options=None):
    """A 440 Hz tone of amplitude 0.5 on every channel."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec or AUDIO_CODECS[format], rate=rate, layout=layout)
        stream.codec_context.options = options or {}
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

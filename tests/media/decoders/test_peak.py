"""The peak that a header states, against the resident memory of a process that decodes."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from media import MediaError, decode_video, probe_video
from tests.media.decoders.test_image import jpeg_of_size, swapped_profile
from tests.media.samples import (
    encode,
    make_animation,
    make_hdr_video,
    make_png,
    make_tiff,
    make_video,
    numbered_frame,
    scene,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

# Each file is decoded in a fork of its own, whose peak starts from what it holds.
MEASURE = """
import ctypes, os, pickle, re, sys, av, pillow_heif
from pathlib import Path
from media import *

def memory(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def measure(file):
    data = file.read_bytes()
    if file.stem.startswith("object"):
        data = pickle.loads(data)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of unpickling.
    before, code_before = memory("VmRSS"), memory("RssFile")
    if file.suffix == ".video":
        header = probe_video(data)
        decode_video(data, header, sample_indices(header, num_frames=4), each=lambda f: f[0, 0])
    else:
        header = probe_image(data)
        decode_image(data)
    code = memory("RssFile") - code_before
    print(file.stem, header.peak_bytes, memory("VmHWM") - before, code, sep=",", flush=True)

for file in sorted(Path(sys.argv[1]).iterdir()):
    if not os.fork():
        measure(file)
        os._exit(0)
    assert not os.wait()[1], file
"""


def images(width, height):
    rgb = scene(width, height)
    rgba, grey = rgb.convert("RGBA"), rgb.convert("L")
    rgba.putalpha(grey)
    deep = np.asarray(grey).astype("u2") * 257
    small = rgba.reduce(2)  # For the slow encoders.
    turn = Image.Exif()
    turn[0x0112] = 6
    extras = {"exif": turn.tobytes(), "icc_profile": swapped_profile()}
    fast = {"compress_level": 1}
    return {
        "jpeg": lambda: encode(rgb, "JPEG"),
        "jpeg turned with a profile": lambda: encode(rgb, "JPEG", **extras),
        "jpeg progressive cmyk": lambda: encode(rgb.convert("CMYK"), "JPEG", progressive=True),
        "jpeg of 200 megapixels": lambda: jpeg_of_size(16320, 12240),
        "png rgba turned with a profile": lambda: encode(rgba, **extras, **fast),
        "png deep grey": lambda: encode(Image.fromarray(deep), transparency=0, **fast),
        "png deep keyed": lambda: make_png(
            width, height, bytes((6 * width + 1) * height), depth=16, key=[0, 0, 1]
        ),
        "png strip": lambda: encode(Image.new("RGBA", (1, 250_000), "white")),
        "object rgba": lambda: pickle.dumps(rgba),
        "object of floats": lambda: pickle.dumps(np.asarray(rgb, "f2") / 255),
        "gif": lambda: encode(grey, "GIF", transparency=0, disposal=2),
        "bmp": lambda: encode(grey, "BMP"),
        "webp lossless rgba": lambda: encode(rgba, "WEBP", lossless=True, method=0, quality=0),
        "tiff one strip": lambda: encode(rgba, "TIFF", compression="zstd", strip_size=2**31 - 1),
        "tiff float": lambda: make_tiff((deep / 65535).astype("f4")[..., None], predictor=1),
        "tiff cmyk with alpha": lambda: make_tiff(
            np.dstack([small, small.getchannel("A")]), tags={262: [5], 338: [1]}
        ),
        "fax turned": lambda: encode(grey.convert("1"), "TIFF", dpi=(204, 98), tiffinfo={274: 6}),
        "jpeg stretched and turned": lambda: encode(rgb, "JPEG", dpi=(100, 200), **extras),
        "avif": lambda: encode(small, "AVIF", speed=10, subsampling="4:4:4"),
        "heic": lambda: encode(small, "HEIC", enc_params={"preset": "ultrafast"}),
    }


def videos(width, height):
    size = (width, height)
    many = {"preset": "ultrafast", "x264-params": "ref=16"}
    fast = {"preset": "ultrafast"}
    frames = [numbered_frame(number, *size) for number in range(3)]
    return {
        "h264 with 16 references": lambda: make_video(
            20, size=size, keyframe_every=99, options=many
        ),
        "mpeg-2 tilted": lambda: make_video(3, size=size, codec="mpeg2video", rotation=30),
        "hdr": lambda: make_hdr_video("hlg", [[1, 0, 0]], size),
        "webp": lambda: make_animation(frames, quality=0),
        "growing": lambda: b"".join(
            make_video(times=[at, at + 100], size=size, format="mpegts", options=fast)
            for at, size in [(0, (64, 48)), (200, size)]
        ),
    }


def measured(folder):
    output = subprocess.check_output([sys.executable, "-c", MEASURE, folder], text=True)
    rows = (line.split(",") for line in output.splitlines())
    return {name: tuple(map(int, sizes)) for name, *sizes in rows}


@pytest.mark.parametrize(
    ("kind", "cases", "size"), [("image", images, (2800, 2000)), ("video", videos, (1280, 720))]
)
def test_stated_peak_covers_the_real_one_and_is_near_it(kind, cases, size, tmp_path):
    files = cases(*size)
    for name, build in files.items():
        (tmp_path / f"{name}.{kind}").write_bytes(build())
    peaks = measured(tmp_path)
    assert peaks.keys() == files.keys()
    # The pages of a library's code are shared, and how many get mapped depends on the page cache.
    for name, (stated, resident, code) in peaks.items():
        assert resident - code <= stated < 4 * resident, name


def test_frames_that_grow_far_past_the_stated_peak_are_refused():
    def clip(size, start):
        options = {"preset": "ultrafast"}
        return make_video(times=[start], size=size, format="mpegts", options=options)

    small = clip((64, 48), 0)
    header = probe_video(small + clip((64, 48), 100))  # As if the growth had gone unseen.
    with pytest.raises(MediaError, match="grow midway to 4800x4000"):
        decode_video(small + clip((4800, 4000), 100), header, [0, 1])

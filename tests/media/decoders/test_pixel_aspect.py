"""An image whose pixels are not square is shown in its true shape."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from media import MediaError, Policy, decode_image, probe_image, tiff_pages
from tests.media.decoders.test_image import STORED, decoded, distance
from tests.media.documents import tiff
from tests.media.samples import encode, make_image, make_tiff, png_chunk, scene


def exif(tags):
    metadata = Image.Exif()
    metadata.update(tags)
    return metadata.tobytes()


def with_tall_pixels(kind, image, orientation):
    """Encode `image` with pixels that are twice as tall as they are wide."""
    turn = {274: orientation}
    if kind == "deep TIFF":
        samples = np.asarray(image, "f4") / 255
        return make_tiff(samples, tags={274: [orientation], 282: [200], 283: [100]})
    if kind.endswith("EXIF"):
        return encode(image, kind.split()[0], exif=exif(turn | {282: 200, 283: 100}))
    if kind == "HEIC":
        return encode(image, kind, exif=exif(turn), pixel_aspect_ratio=(1, 2))
    if kind == "TIFF":
        return encode(image, kind, tiffinfo=turn, dpi=(200, 100))
    return encode(image, kind, exif=exif(turn), dpi=(200, 100))


@pytest.mark.parametrize("orientation", [1, 3, 5, 6])
@pytest.mark.parametrize(
    "kind", ["TIFF", "deep TIFF", "JPEG", "PNG", "HEIC", "JPEG EXIF", "WEBP EXIF", "AVIF EXIF"]
)
def test_resolutions_belong_to_the_stored_axes(kind, orientation):
    stored = Image.fromarray(STORED[orientation](np.asarray(scene(128, 96))))
    squashed = stored.resize((stored.width, stored.height // 2))
    assert distance(decoded(with_tall_pixels(kind, squashed, orientation)), scene(128, 96)) < 8


def test_each_page_of_a_fax_has_its_own_resolutions():
    page = Image.new("1", (1728, 98), 1)
    modes = [(page, {282: 204, 283: down, 296: 2}) for down in (98, 196, 391)]
    pages = tiff_pages(tiff(*modes, compression="group3"))
    assert [decoded(page).shape[:2] for page in pages] == [(204, 1728), (102, 1728), (98, 3312)]


def test_formats_that_state_only_a_ratio_or_have_no_orientation():
    gif, jpeg, png = (make_image(format=format) for format in ("GIF", "JPEG", "PNG"))
    avif = make_image(format="AVIF")
    wide = [
        avif.replace(b"pixi\0\0\0\0\3\10\10\10", b"pasp" + struct.pack(">II", 2, 1)),
        make_image(format="BMP", dpi=(100, 200)),
        gif[:12] + bytes([2 * 64 - 15]) + gif[13:],
        jpeg[:13] + struct.pack(">BHH", 0, 1, 2) + jpeg[18:],
        png[:33] + png_chunk(b"pHYs", struct.pack(">IIB", 1, 2, 0)) + png[33:],
        make_image(format="TIFF", tiffinfo={282: 1, 283: 2, 296: 1}),
    ]
    assert [decoded(data).shape[:2] for data in wide] == [(48, 128)] * len(wide)


@pytest.mark.parametrize(
    ("codec", "layout"), [("png", "rgb24"), ("mjpeg", "yuvj420p"), ("tiff", "rgb24")]
)
def test_a_frame_that_ffmpeg_took_from_an_anamorphic_video(codec, layout):
    encoder = av.CodecContext.create(codec, "w")
    encoder.width = encoder.height = 64
    encoder.pix_fmt = layout
    encoder.time_base = Fraction(1, 25)
    encoder.sample_aspect_ratio = Fraction(3, 2)
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    frame = av.VideoFrame.from_ndarray(noise).reformat(format=layout)
    [packet] = encoder.encode(frame) + encoder.encode(None)
    assert decoded(bytes(packet)).shape[:2] == (64, 96)


@pytest.mark.parametrize("format", ["TIFF", "JPEG", "PNG", "BMP"])
@pytest.mark.parametrize("dpi", [(0, 72), (1, 72), (72, 1), (1, 2), (300, 299), (72, 60000)])
def test_nonsense_resolutions_change_nothing(format, dpi):
    assert decoded(make_image(format=format, dpi=dpi)).shape[:2] == (48, 64)


def test_stale_resolutions_change_nothing():
    resampled = make_image(format="JPEG", dpi=(200, 200), exif=exif({282: 200, 283: 100}))
    resized = scene()
    resized.info["dpi"] = (200, 100)
    assert decoded(resampled).shape[:2] == decoded(resized).shape[:2] == (48, 64)


def test_limits_and_drafts_apply_to_the_size_that_is_shown():
    data = make_image(640, 240, "JPEG", dpi=(200, 100))
    for read in (probe_image, decode_image):
        with pytest.raises(MediaError, match=r"640x480, over the limit .*max_pixels"):
            read(data, policy=Policy(max_pixels=640 * 479))
    assert decode_image(data, at_least=(160, 120)).size == (160, 120)
    assert decode_image(data, at_least=(160, 121)).size == (320, 240)

"""A video's frames as a player shows them."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from media import MediaError, Policy, decode_video, probe_video
from tests.media.samples import encode, make_animation, make_hdr_video, make_video, numbered_frame

STORED = numbered_frame(5, 64, 48)


def shown(data, index=5):
    header = probe_video(data)
    frame = decode_video(data, header, [index]).frames[0]
    assert frame.shape == (header.height, header.width, 3)
    return frame.astype(int)


def assert_alike(frame, expected):
    assert frame.shape == np.shape(expected)
    assert np.abs(frame - expected).mean() < 10


def with_aspect(aspect, **options):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = aspect

    return make_video(6, prepare=prepare, **options)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("flip", [None, "hflip", "vflip"])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_turns_and_mirrors_are_applied(degrees, flip, format):
    flips = {flip: True} if flip else {}
    data = make_video(
        6, format=format, prepare=lambda stream: stream.set_display_rotation(degrees, **flips)
    )
    turned = np.rot90(STORED, degrees // 90)
    assert_alike(shown(data), {None: turned, "hflip": turned[:, ::-1], "vflip": turned[::-1]}[flip])


def test_any_angle_is_applied_and_crops_nothing():
    frame = shown(make_video(6, rotation=30))
    assert frame.shape == (74, 79, 3)
    assert_alike(frame, Image.fromarray(STORED).rotate(30, expand=True).resize((79, 74)))


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts", "avi"])
@pytest.mark.parametrize(("aspect", "width"), [(Fraction(2), 128), (Fraction(3, 4), 48)])
def test_pixels_are_made_square(aspect, width, format):
    assert_alike(shown(with_aspect(aspect, format=format)), numbered_frame(5, width, 48))


def test_pixels_are_made_square_before_the_turn():
    assert_alike(shown(with_aspect(Fraction(2), rotation=90)), np.rot90(numbered_frame(5, 128, 48)))


def test_matrix_may_stretch():
    matrix = [2 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30]
    data = make_video(6, prepare=lambda stream: stream.set_display_matrix(matrix))
    assert_alike(shown(data), numbered_frame(5, 128, 48))


def test_stretched_size_is_held_to_the_limit():
    with pytest.raises(MediaError, match=r"128x48.*max_pixels"):
        probe_video(with_aspect(Fraction(2)), policy=Policy(max_pixels=64 * 48))
    assert shown(with_aspect(Fraction(200))).shape == (48, 64, 3)


@pytest.mark.parametrize("transfer", ["hlg", "pq"])
def test_hdr_is_shown_in_srgb(transfer):
    greys = [[level] * 3 for level in (0, 0.18, 1, 2, 3.5)]
    frame = shown(make_hdr_video(transfer, [*np.eye(3), *greys]), 0)
    red, green, blue, black, grey, white, bright, brighter = frame[32, 16::32]
    for channel, colour in enumerate([red, green, blue]):
        assert colour[channel] > 190 and np.delete(colour, channel).max() < 25
    assert black.max() < 10 and white.min() > 220
    assert np.abs(grey - {"pq": 118, "hlg": 100}[transfer]).max() < 4
    assert white[1] < bright[1] < brighter[1]


@pytest.mark.parametrize("format", ["WEBP", "GIF", "mov"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_transparent_frames_get_the_ground_that_an_image_would(format, ink, ground):
    frames = np.zeros((2, 48, 64, 4), np.uint8)
    frames[0, :8, :8] = frames[1, :16, :16] = (ink, ink, ink, 255)
    if format == "WEBP":
        data = make_animation(frames)
    elif format == "GIF":
        first, second = map(Image.fromarray, frames)
        data = encode(first, "GIF", save_all=True, append_images=[second], duration=100)
    else:
        with av.open(file := io.BytesIO(), "w", "mov") as container:
            stream = container.add_stream("qtrle", 10, width=64, height=48, pix_fmt="argb")
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        data = file.getvalue()
    frame = shown(data, 1)
    assert (frame[12, 12].tolist(), frame[40, 40].tolist()) == ([ink] * 3, [ground] * 3)

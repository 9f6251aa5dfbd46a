"""TIFFs with deep or extra samples."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from media import MediaError, decode_image, probe_image
from tests.media.decoders.test_hostile import SMALL, mutated
from tests.media.decoders.test_image import STORED, decoded
from tests.media.samples import encode, make_tiff

LEVELS = np.random.default_rng(0).integers(0, 256, (20, 37, 4))
LEVELS[0, 0], LEVELS[0, 1] = 0, 255
WHITES = {"u2": 65535, "u4": 2**32 - 1, "i2": 32767, "f2": 1, "f4": 1, "f8": 1}
STORAGE = {
    "plain": {},
    "compressed": {"predictor": 1},
    "predicted": {"predictor": 2},
    "planes": {"planar": True},
    "compressed planes": {"planar": True, "predictor": 2},
    "tiles": {"tile": 16},
    "compressed tiles": {"tile": 16, "predictor": 2},
    "tiled planes": {"tile": 16, "planar": True, "predictor": 2},
}


def samples(dtype, count, white=None):
    values = LEVELS[..., :count] / 255 * (white or WHITES[dtype])
    return (values if dtype[0] == "f" else values.round()).astype(dtype)


def assert_shows(data, levels):
    assert np.abs(decoded(data) - levels).max() <= 1.5


def on_white(count):
    if count % 2:
        return LEVELS[..., :count]
    colour, alpha = LEVELS[..., : count - 1], LEVELS[..., count - 1 : count] / 255
    return colour * alpha + 255 * (1 - alpha)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("dtype", WHITES)
def test_every_type_of_sample_however_it_is_stored(dtype, storage):
    options = STORAGE[storage]
    if dtype[0] == "f" and options.get("predictor") == 2:
        options = options | {"predictor": 3}
    for order in "<>":
        for count in (1, 2, 3, 4):
            assert_shows(make_tiff(samples(dtype, count), order=order, **options), on_white(count))


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "lzma", "zstd"])
@pytest.mark.parametrize(("dtype", "white", "predictor"), [("f4", 1, 3), ("i4", 65535, 2)])
def test_files_that_libtiff_wrote(dtype, white, predictor, compression):
    image = Image.fromarray(samples(dtype, 1, white)[..., 0])
    tags = {} if compression == "packbits" else {317: predictor}
    assert_shows(encode(image, "TIFF", compression=compression, tiffinfo=tags), on_white(1))
    assert_shows(encode(image, "TIFF", big_tiff=True), on_white(1))


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("options", [{}, {"order": ">", "predictor": 1}, {"tile": 16}], ids=str)
def test_packed_samples_reach_white(bits, options):
    for count in (1, 3):
        data = make_tiff(samples("u2", count, 2**bits - 1), bits=bits, **options)
        assert_shows(data, on_white(count))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_white_may_be_zero(dtype, order):
    assert_shows(make_tiff(samples(dtype, 1), order=order, tags={262: [0]}), 255 - on_white(1))


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("i2", -32768, 32767), ("i2", -1024, 3071), ("f4", -1, 1), ("f4", 0, 255), ("f4", 0, 9)],
)
def test_samples_with_no_declared_range_are_spread_over_the_levels(dtype, black, white):
    values = (black + samples("f8", 1, white - black)).astype(dtype)
    assert_shows(make_tiff(values), on_white(1))


def test_stray_floats_do_not_darken_the_rest():
    values, levels = samples("f4", 1), on_white(1).copy()
    values[1, :4, 0], levels[1, :4, 0] = [1.2, -0.1, np.nan, np.inf], [255, 0, 0, 255]
    assert_shows(make_tiff(values), levels)


def test_premultiplied_and_unspecified_extra_samples():
    values = samples("f4", 4)
    assert_shows(make_tiff(values, tags={338: [0]}), on_white(3))
    values[..., :3] *= values[..., 3:]
    assert np.abs(decoded(make_tiff(values, tags={338: [1]})) - on_white(4)).max() < 3


def test_inks_and_palettes():
    inks = make_tiff(samples("u2", 4), planar=True, tags={262: [5], 338: []})
    assert_shows(inks, decoded(Image.frombytes("CMYK", (37, 20), LEVELS.astype("u1"))).astype(int))
    ramp = list(range(0, 65536, 64))
    tags = {262: [3], 320: ramp + ramp[::-1] + [0] * 1024}
    expected = np.dstack([on_white(1), 255 - on_white(1), 0 * on_white(1)])
    assert_shows(make_tiff(samples("u2", 1, 1023), bits=10, tags=tags), expected)


# By photometric interpretation: a colour's samples, the samples of no colour, and what it shows.
COLOURS = {
    0: ([155], [0], [100, 100, 100]),
    1: ([100], [0], [100, 100, 100]),
    2: ([200, 40, 40], [0] * 3, [200, 40, 40]),
    5: ([55, 215, 215, 0], [0] * 4, [200, 40, 40]),
    6: ([88, 101, 208], [0, 128, 128], [200, 40, 40]),
    8: ([115, 62, 42], [0] * 3, [200, 40, 40]),
    9: ([115, 190, 170], [0, 128, 128], [200, 40, 40]),
}


@pytest.mark.parametrize("extra", [[], [0], [1], [2], [0, 2], [2, 0, 0, 0]], ids=str)
@pytest.mark.parametrize("photometric", COLOURS)
def test_extra_samples_beside_any_kind_of_colour(photometric, extra):
    colour, zero, shown = map(np.array, COLOURS[photometric])
    if 1 in extra:
        colour = zero + (colour - zero) / 2
    if any(extra):
        shown = (shown + 255) / 2
    pixel = np.array([*colour, *(127.5 if meaning else 7 for meaning in extra)])
    tags = {262: [photometric], 338: extra, 530: [1, 1]}
    for dtype, scale in (("u1", 1), ("u2", 257)):
        stored = np.tile((pixel * scale).round().astype(dtype), (9, 20, 1))
        for storage in ("plain", "predicted", "tiled planes"):
            data = make_tiff(stored, tags=tags, **STORAGE[storage])
            assert np.abs(decoded(data) - shown).max() < 6, (dtype, storage)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_alpha_of_fewer_than_eight_bits(bits):
    top = 2**bits - 1
    stored = np.array([[[0, top], [0, 0], [top, top]]], "u1")
    assert decoded(make_tiff(stored, bits=bits))[0, :, 0].tolist() == [0, 255, 255]
    palette = {262: [3], 320: [65535] * 2**bits + [0] * 2 ** (bits + 1)}
    shown = decoded(make_tiff(stored, bits=bits, tags=palette))
    assert shown[0, :2].tolist() == [[255, 0, 0], [255, 255, 255]]


@pytest.mark.parametrize(
    ("count", "tags"),
    [
        (5, {262: [5], 338: [2], 259: [7]}),
        (6, {262: [5], 332: [2]}),
        (3, {259: [34712]}),
        (3, {258: [5, 6, 5]}),
        (4, {262: [6]}),
        (1, {262: [32803]}),
    ],
    ids=["jpeg of five", "spot inks", "jpeg 2000", "5-6-5", "subsampled with alpha", "sensor data"],
)
def test_shallow_kinds_that_cannot_be_read_are_not_called_damaged(count, tags):
    with pytest.raises(MediaError, match="TIFF is not supported"):
        probe_image(make_tiff(np.zeros((8, 8, count), "u1"), tags=tags))


@pytest.mark.parametrize("orientation", STORED)
def test_orientation(orientation):
    stored = STORED[orientation](samples("f4", 3))
    assert_shows(make_tiff(stored, tags={274: [orientation]}), on_white(3))


@pytest.mark.parametrize("tags", [{259: [7]}, {262: [32803]}], ids=["jpeg", "sensor data"])
def test_kinds_that_cannot_be_read_are_not_called_damaged(tags):
    with pytest.raises(MediaError, match="16-bit TIFF is not supported"):
        probe_image(make_tiff(samples("u2", 2), tags=tags))


@pytest.mark.parametrize("predictor", [None, 1])
def test_missing_samples_are_refused(predictor):
    for tags in ({257: [40]}, {273: [8, 8, 10**6]}):
        with pytest.raises(MediaError, match="truncated"):
            decode_image(make_tiff(samples("f4", 3), predictor=predictor, tags=tags))


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=150)
@given(data=st.data(), storage=st.sampled_from(list(STORAGE)))
def test_mutated_file_gives_an_image_or_our_error(data, storage):
    file = data.draw(mutated(make_tiff(samples("i2", 2)[:3, :3], **STORAGE[storage])))
    try:
        header = probe_image(file, policy=SMALL)
        if header.peak_bytes < 2**28:
            assert decode_image(file, policy=SMALL).size == (header.width, header.height)
    except MediaError as error:
        assert "\n" not in str(error)

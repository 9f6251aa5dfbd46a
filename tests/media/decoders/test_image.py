import io
import pickle
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from media import ImageHeader, MediaError, Policy, decode_image, probe_image
from tests.media.samples import (
    encode,
    make_image,
    make_png,
    make_video,
    png_chunk,
    public_files,
    scene,
)

FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "HEIC"]
WHITE, BLACK = [255, 255, 255], [0, 0, 0]
# How a camera stores an upright image under each EXIF orientation.
STORED = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def decoded(source):
    result, header = decode_image(source), probe_image(source)
    assert (result.mode, result.size, result.info) == ("RGB", (header.width, header.height), {})
    return np.asarray(result)


def distance(a, b):
    a, b = np.asarray(a, int), np.asarray(b, int)
    assert a.shape == b.shape
    return np.abs(a - b).mean()


def oriented(orientation, format="JPEG", size=(64, 48)):
    image = Image.fromarray(STORED[orientation](np.asarray(scene(*size))))
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(image, format, exif=exif.tobytes())


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """sRGB, still under that name, with its red and blue primaries exchanged."""
    profile = srgb_profile().replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ")
    return profile.replace(b"????", b"bXYZ")


@pytest.mark.parametrize("format", FORMATS)
def test_format_is_taken_from_the_bytes(format):
    assert distance(decoded(make_image(format=format)), scene()) < 6


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(orientation, format):
    assert distance(decoded(oriented(orientation, format)), scene()) < 6


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif",
    [
        b"nonsense",
        b"II*\0\xff\xff\xff\x7f",
        b"II*\0\x08\0\0\0\x09\0\x12\x01",
        b"II*\0\x08\0\0\0\x01\0" + struct.pack("<HHII", 0x0112, 3, 1, 9) + bytes(4),
    ],
)
def test_damaged_exif_is_ignored(exif, format):
    assert distance(decoded(make_image(format=format, exif=b"Exif\0\0" + exif)), scene()) < 6


def test_valid_kinds_that_cannot_be_read_are_not_called_damaged():
    twelve_bits = make_image(format="JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c")
    bmp = make_image(format="BMP")
    wrapped_png = bmp[:30] + b"\x05" + bmp[31:54] + make_image()
    for data in (twelve_bits, wrapped_png):
        with pytest.raises(MediaError, match="image is not supported"):
            probe_image(data)


def test_kinds_of_jpeg():
    assert distance(decoded(make_image(format="JPEG", progressive=True)), scene()) < 6
    assert distance(decoded(encode(scene().convert("CMYK"), "JPEG")), scene()) < 6
    grey = scene().convert("L")
    assert distance(decoded(encode(grey, "JPEG")), grey.convert("RGB")) < 6


@pytest.mark.parametrize("format", ["MPO", "GIF", "WEBP", "PNG", "TIFF"])
def test_first_of_several_frames_is_used(format):
    data = make_image(format=format, save_all=True, append_images=[scene().rotate(180)])
    assert distance(decoded(data), scene()) < 6


@pytest.mark.parametrize("size", [(1, 1), (257, 27), (300, 1), (1093, 5)])
def test_odd_sizes(size):
    assert distance(decoded(make_image(*size)), scene(*size)) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_is_composited_on_white(mode):
    image = Image.new(mode, (3, 1))
    image.putalpha(Image.frombytes("L", (3, 1), bytes([0, 128, 255])))
    assert decoded(encode(image)).tolist() == [[WHITE, [127] * 3, BLACK]]


def lettering(ink, ground=(0, 0, 0, 0)):
    image = Image.new("RGBA", (1000, 600), ground)  # Several bands, of which the first is empty.
    image.paste(ink, (100, 400, 200, 500))
    return image


@pytest.mark.parametrize("format", ["PNG", "GIF", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("ground", [(0, 0, 0, 0), (255, 255, 255, 0)])
def test_white_lettering_gets_a_dark_ground(format, ground):
    pixels = decoded(encode(lettering("white", ground), format))
    assert pixels[0, 0].max() < 5 and pixels[450, 150].min() > 250


def test_ground_stays_white_unless_it_hides_everything():
    assert decoded(lettering((235, 235, 240, 128)))[0, 0].tolist() == BLACK
    with_a_dot = lettering("white")
    with_a_dot.putpixel((999, 599), (0, 0, 0, 255))
    for image in (with_a_dot, lettering("yellow"), lettering((0, 0, 0, 20)), lettering(0)):
        assert decoded(image)[0, 0].tolist() == WHITE


@pytest.mark.parametrize(("format", "key"), [("PNG", 0), ("PNG", b"\0\xff"), ("GIF", 0)])
def test_transparent_palette_entry_is_white(format, key):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([9, 9, 9, 0, 0, 0])
    assert decoded(encode(image, format, transparency=key)).tolist() == [[WHITE, BLACK]]


@pytest.mark.parametrize(
    ("depth", "key", "row"),
    [
        (1, [0], b"\x00"),
        (2, [1], b"\x40"),
        (4, [5], b"\x50"),
        (8, [7], b"\7\0"),
        (16, [1], b"\0\1\0\0"),
        (8, [1, 2, 3], b"\1\2\3\0\0\0"),
        (16, [0, 0, 0], bytes(11) + b"\1"),
        (16, [0x1234, 0, 0], b"\x12\x34" + bytes(10)),
    ],
)
def test_transparent_colour_is_white_at_every_depth(depth, key, row):
    data = make_png(2, 1, b"\0" + row, depth=depth, colour_type=2 * (len(key) == 3), key=key)
    assert decoded(data).tolist() == [[WHITE, WHITE if depth == 1 else BLACK]]


@pytest.mark.parametrize(
    ("format", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "i4", 65535), ("TIFF", "f4", 1)],
)
def test_deep_grey_is_scaled_not_clipped(format, dtype, white):
    ramp = Image.fromarray((np.arange(256) * white / 255).astype(dtype)[None])
    assert decoded(encode(ramp, format))[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_colour_profile_is_applied(format):
    data = make_image(format=format, icc_profile=swapped_profile())
    assert distance(decoded(data), np.asarray(scene())[..., ::-1]) < 6


def test_profile_and_alpha_together():
    image = Image.frombytes("RGBA", (2, 1), bytes([255, 0, 0, 255, 255, 0, 0, 0]))
    pixels = decoded(encode(image, icc_profile=swapped_profile()))
    assert distance(pixels, [[[0, 0, 255], WHITE]]) < 1


def test_srgb_damaged_and_mismatched_profiles_change_nothing():
    for profile in (srgb_profile(), b"nonsense", swapped_profile()[:200]):
        assert distance(decoded(make_image(icc_profile=profile)), scene()) == 0
    grey = scene().convert("L")
    assert distance(decoded(encode(grey, icc_profile=swapped_profile())), grey.convert("RGB")) == 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html><svg>", "HTML page"),
        (b"<html><head><title>404", "HTML page"),
        (b"%PDF-1.7\n", "PDF"),
        (b'<svg xmlns="x"/>', "SVG"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\n<!-- a -->\n<svg/>', "SVG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "PostScript"),
        (b'{"error": 1}', "JSON"),
        (b"Not found\n", "plain text"),
        (bytes(range(256)), "no supported format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(data, cause):
    for function in (probe_image, decode_image):
        with pytest.raises(MediaError, match=cause):
            function(data)


def test_video_is_not_an_image():
    with pytest.raises(MediaError, match="video"):
        decode_image(make_video(2))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_truncated_file_says_so(format):
    data = make_image(256, 256, format)
    with pytest.raises(MediaError, match="truncated"):
        decode_image(data[: len(data) * 3 // 4])


LONG_TEXT = zlib.compress(b"an editor's history\n" * 60_000)


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "chunks",
    [
        png_chunk(b"zTXt", b"Comment\0\0" + LONG_TEXT),
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LONG_TEXT),
        png_chunk(b"iCCP", b"name\0\0" + LONG_TEXT),
        png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(10**6))) * 70,
        png_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4),
        png_chunk(b"tEXt", b"interlace\0yes") + png_chunk(b"tEXt", b"transparency\0no"),
        png_chunk(b"pHYs", b"\0"),
    ],
    ids=["text", "xmp", "profile", "many texts", "checksum", "keywords", "short"],
)
def test_png_metadata_cannot_spoil_the_image(chunks, at):
    data = oriented(6, "PNG")
    assert distance(decoded(data[:at] + chunks + data[at:]), scene()) == 0


def test_orientation_in_a_pngs_text_is_applied():
    data = encode(Image.fromarray(STORED[6](np.asarray(scene()))))
    xmp = png_chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>')
    assert distance(decoded(data[:33] + xmp + data[33:]), scene()) == 0


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"optimize": True}],
    ids=str,
)
def test_jpeg_may_lack_its_end_marker_but_none_of_its_image(options):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    data = encode(Image.fromarray(noise), "JPEG", **options)
    for cut in (data[:-1], data[:-2]):
        assert distance(decoded(cut), decoded(data)) == 0
        assert decode_image(cut, at_least=(9, 9)) == decode_image(data, at_least=(9, 9))
    for end in range(len(data) - 150, len(data) - 8):
        with pytest.raises(MediaError, match="truncated"):
            decode_image(data[:end])


def jpeg_of_size(width, height):
    """Grey throughout, as its scan ends at once."""
    data = bytearray(encode(Image.new("L", (8, 8), 128), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    return bytes(data)


def test_200_megapixel_jpeg_is_decoded_at_reduced_scale():
    data = jpeg_of_size(16320, 12240)
    assert probe_image(data) == ImageHeader(16320, 12240)
    assert decode_image(data, at_least=(1024, 768)).size == (2040, 1530)
    for at_least in (None, (9000, 9000)):
        assert decode_image(data, at_least=at_least).size == (8160, 6120)
    for source, policy in [
        (data, Policy(max_pixels=10**8)),
        (jpeg_of_size(16385, 16384), Policy()),
        (make_png(16320, 12240), Policy()),
    ]:
        with pytest.raises(MediaError, match="max_pixels"):
            probe_image(source, policy=policy)


@pytest.mark.parametrize("order", [1, -1], ids=["wide", "tall"])
def test_each_side_has_a_limit(order):
    assert decode_image(make_image(*(250_000, 1)[::order])).size == (250_000, 1)[::order]
    for side in (250_001, 170_000_000):
        size = (side, 1)[::order]
        for source in (make_png(*size), np.broadcast_to(np.uint8(0), size)):
            for function in (probe_image, decode_image):
                with pytest.raises(MediaError, match="250,000 pixels on each side"):
                    function(source)


def test_headers_are_compared_by_size_alone():
    png, webp = probe_image(make_image()), probe_image(make_image(format="WEBP"))
    assert png.peak_bytes != webp.peak_bytes
    assert len({png, webp, ImageHeader(64, 48)}) == 1
    assert (png != webp, png != ImageHeader(48, 64), png != (64, 48)) == (False, True, True)


@pytest.mark.parametrize("format", FORMATS)
def test_pixel_limit_is_exact(format):
    data = make_image(format=format)
    assert probe_image(data, policy=Policy(max_pixels=64 * 48)) == ImageHeader(64, 48)
    for function in (probe_image, decode_image):
        with pytest.raises(MediaError, match=r"64x48.*max_pixels"):
            function(data, policy=Policy(max_pixels=64 * 48 - 1))


@pytest.mark.filterwarnings("error")
def test_probe_reads_only_the_header_and_ignores_pillows_own_limit():
    assert probe_image(make_png(13000, 13000)) == ImageHeader(13000, 13000)


def test_pillows_globals_are_left_alone():
    decode_image(make_image(format="HEIC"))
    assert "HEIF" not in Image.OPEN
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(
    ("at_least", "size"),
    [
        ((100, 50), (100, 50)),
        ((101, 50), (200, 100)),
        ((1, 150), (400, 200)),
        ((999, 1), (800, 400)),
    ],
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_jpeg_is_reduced_only_while_the_upright_size_remains(orientation, at_least, size):
    result = decode_image(oriented(orientation, size=(800, 400)), at_least=at_least)
    assert distance(result, scene(*size)) < 6


def test_callers_image_is_never_changed():
    image = Image.open(io.BytesIO(oriented(6)))
    info = dict(image.info)
    assert distance(decode_image(image, at_least=(1, 1)), scene()) < 6
    assert (image.size, image.info) == ((48, 64), info)
    plain = scene()
    decode_image(plain).paste(0, (0, 0, 9, 9))
    assert plain == scene()


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "WEBP"])
def test_callers_image_may_have_come_from_another_process(format):
    image = pickle.loads(pickle.dumps(Image.open(io.BytesIO(make_image(format=format)))))
    assert distance(decoded(image), scene()) < 6


def test_decoding_twice_turns_once():
    assert distance(decoded(decode_image(oriented(6))), scene()) < 6


def test_one_unloaded_image_can_be_shared_by_threads():
    noise = np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8)
    image = Image.open(io.BytesIO(encode(Image.fromarray(noise), compress_level=1)))
    with ThreadPoolExecutor(4) as threads:
        assert all(distance(each, noise) == 0 for each in threads.map(decode_image, [image] * 4))


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pil_mode(mode):
    assert decoded(Image.new(mode, (3, 2))).shape == (2, 3, 3)


def test_arrays():
    pixels = np.asarray(scene())

    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return pixels

    for array in (pixels, pixels / 255, pixels.astype("u2") * 257, np.asfortranarray(pixels)):
        assert distance(decoded(array), pixels) == 0
    assert distance(decoded(Tensor()), pixels) == 0
    assert decoded(np.array([[True, False]])).tolist() == [[WHITE, BLACK]]
    for channels, colour in [(1, BLACK), (2, WHITE), (3, BLACK), (4, WHITE)]:
        assert decoded(np.zeros((1, 1, channels), np.uint8)).tolist() == [[colour]]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros((3, 8, 8), np.uint8), "HxWxC"),
        (np.zeros(8, np.uint8), "HxWxC"),
        (np.zeros((0, 8), np.uint8), "HxWxC"),
        (np.zeros((2, 2), np.int64), "not int64"),
        (np.full((2, 2), 255.0), r"0\.\.1"),
        (np.full((2, 2), np.nan), r"0\.\.1"),
        (np.broadcast_to(np.uint8(0), (20000, 20000)), "max_pixels"),
        (Image.new("RGB", (0, 0)), "empty"),
        ("a.png", "not str"),
    ],
)
def test_bad_objects_say_why(source, cause):
    with pytest.raises(MediaError, match=cause):
        decode_image(source)


def test_public_orientations_show_one_scene():
    images = [decode_image(file.read_bytes()) for file in public_files("exif/*.jpg")]
    assert [image.size for image in images] == [(1800, 1200)] * 8
    assert all(distance(image.reduce(8), images[0].reduce(8)) < 3 for image in images)


def test_public_pngs_match_an_independent_decoder():
    import av

    for file in public_files("pngsuite/*.png"):
        with av.open(file) as container:
            frame = next(container.decode(video=0))
        deep = "16" in file.stem
        if frame.format.name == "ya16be":  # FFmpeg's converter mishandles its alpha.
            rows = np.frombuffer(frame.planes[0], ">u2").reshape(frame.height, -1, 2)
            rgba = rows[:, : frame.width, [0, 0, 0, 1]] / 65535
        else:
            rgba = frame.to_ndarray(format="rgba64le" if deep else "rgba") / (
                65535 if deep else 255
            )
        on_white = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        assert np.abs(decoded(file.read_bytes()) - on_white).max() <= 2.5, file.name


def test_public_photos():
    for file in public_files("photos/*"):
        with Image.open(file) as image:
            if file.stem == "rocket":
                profile = io.BytesIO(image.info["icc_profile"])
                expected = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"))
                assert distance(expected, image) > 1
            else:
                page = Image.new("RGBA", image.size, "white")
                expected = Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")
        assert distance(decoded(file.read_bytes()), expected) < 0.5, file.name

"""Which of a TIFF's directories are its pages."""

import struct

import pytest
from PIL import Image

from media import MediaError, decode_image, tiff_pages
from tests.media.documents import tiff


def grey(level, size=(32, 24)):
    return Image.new("L", size, level)


def pages(data):
    return [(page.size, page.getpixel((0, 0))[0]) for page in map(decode_image, tiff_pages(data))]


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_each_page_has_its_own_size_and_orientation(options):
    data = tiff(grey(10), grey(20, (16, 12)), (grey(30), {274: 6}), **options)
    assert pages(data) == [((32, 24), 10), ((16, 12), 20), ((24, 32), 30)]


def test_a_fax():
    data = tiff(*(Image.new("1", (64, 48), ink) for ink in (0, 1)), compression="group4")
    assert pages(data) == [((64, 48), 0), ((64, 48), 255)]


def test_a_thumbnail_is_no_page():
    data = tiff(grey(10), (grey(11, (8, 6)), {254: 1}), grey(20))
    assert pages(data) == [((32, 24), 10), ((32, 24), 20)]


def test_a_broken_chain_is_refused_rather_than_cut_short():
    data = bytearray(tiff(grey(10), grey(20)))
    [first] = struct.unpack_from("<I", data, 4)
    link = first + 2 + 12 * struct.unpack_from("<H", data, first)[0]
    for target, cause in [(first, "form a loop"), (len(data) + 8, "truncated or damaged")]:
        struct.pack_into("<I", data, link, target)
        with pytest.raises(MediaError, match=cause):
            tiff_pages(bytes(data))

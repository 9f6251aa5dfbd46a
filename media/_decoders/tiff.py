"""Choosing the reader for a TIFF, on a worker thread.

Pillow reads only the commonest kinds of TIFF right, and `DeepTiffFile` reads the others.
"""

from typing import IO

from PIL import ImageFile
from PIL import TiffImagePlugin as tiff

from media._decoders.deep_tiff import DeepTiffFile
from media._decoders.tiff_tags import (
    BYTE_CODECS,
    CMYK,
    GREY,
    PIXEL_CODECS,
    RGB,
    UNCOMPRESSED,
    YCBCR,
    first_value,
    is_subsampled,
    read_tags,
    unsupported,
)

_INK_SET = 332  # This tag is 1 if the inks are cyan, magenta, yellow and black.
# These pairs of a photometric interpretation and a number of samples are left to Pillow.
_COMMON_KINDS = ((GREY, 1), (RGB, 3), (RGB, 4), (CMYK, 4))


def open_tiff(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open the first page with the reader that suits it."""
    tags = read_tags(file)
    if tiff.IMAGEWIDTH not in tags or tiff.IMAGELENGTH not in tags:
        raise SyntaxError("the dimensions are missing")
    if tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == CMYK and tags.get(_INK_SET, 1) != 1:
        raise unsupported(tags)
    compression = tags.get(tiff.COMPRESSION, UNCOMPRESSED)
    if compression not in BYTE_CODECS and compression not in PIXEL_CODECS:
        raise unsupported(tags)
    file.seek(0)
    is_big_endian_bigtiff = file.read(4) == b"MM\0+"  # Pillow misreads its header.
    file.seek(0)
    if _suits_pillow(tags) and not is_big_endian_bigtiff:
        try:
            return tiff.TiffImageFile(file)
        except SyntaxError as error:
            if "unknown pixel mode" not in str(error) and "samples per pixel" not in str(error):
                raise
        file.seek(0)
    return DeepTiffFile(file)


def _suits_pillow(tags: tiff.ImageFileDirectory_v2) -> bool:
    """Say whether Pillow's own reader decodes a TIFF with these tags correctly."""
    bits = first_value(tags, tiff.BITSPERSAMPLE, 1)
    photometric = tags.get(tiff.PHOTOMETRIC_INTERPRETATION)
    num_samples = tags.get(tiff.SAMPLESPERPIXEL, 1)
    is_interleaved = tags.get(tiff.PLANAR_CONFIGURATION, 1) == 1
    if tags.get(tiff.COMPRESSION, UNCOMPRESSED) in PIXEL_CODECS:
        is_plain_ycbcr = photometric == YCBCR and num_samples == 3
        planes_work = num_samples == 1 or photometric in (RGB, CMYK) or is_plain_ycbcr
        return bits <= 8 and (is_interleaved or planes_work)
    if photometric == YCBCR:
        return bits == 8 and is_subsampled(tags)
    is_unsigned = first_value(tags, tiff.SAMPLEFORMAT, 1) == 1
    if bits > 8 and not is_unsigned:
        return False
    if bits <= 8 and num_samples == 1:
        return bool(is_interleaved)
    return (
        bits in (8, 16)
        and (photometric, num_samples) in _COMMON_KINDS
        and is_interleaved
        and tags.get(tiff.FILLORDER, 1) == 1
    )

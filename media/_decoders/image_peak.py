"""The most memory that decoding an image takes, known from its header.

The figures for each pixel follow from what the libraries allocate, and the tests measure them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from media._decoders.bit_depth import BAND_PIXELS
from media._decoders.jpeg import JpegFile
from media._decoders.pixels import orientation
from media._decoders.tiff import DeepTiffFile

_RGB = 4  # Bytes in which Pillow holds a pixel of several bands.
_MIB = 2**20
_BUFFERS = 96 * 2**10  # A block of the file, and the window that inflates it.
_PNG_HEADER = 41  # Bytes before the pixels, in a file with no metadata.
_LARGE_CODECS = ("WEBP", "AVIF", "HEIF", "TIFF", DeepTiffFile.format)


def image_peak(
    image: Image.Image, file_size: int | None, shown: tuple[int, int], scale: int
) -> int:
    """Bound the decoding of an opened file, or of a caller's image, which has no `file_size`.

    `shown` is its size with square pixels, and it is decoded at one part in `scale` of that.
    """
    shown_pixels = (shown[0] // scale + 1) * (shown[1] // scale + 1)
    pixels = (image.width // scale + 1) * (image.height // scale + 1)
    loaded = file_size is None and getattr(image, "fp", None) is None
    stored = 0 if loaded else pixels * _pixel_bytes(image.mode)
    as_is = image.mode == "RGB" and not (image.has_transparency_data or _has_profile(image))
    stages = [0 if loaded else stored + _BUFFERS + _scratch(image, file_size or 0)]
    if not as_is or file_size is None:
        stages.append(stored + _RGB * pixels)
    if shown != image.size:
        stages.append(_RGB * (pixels + shown_pixels))
    if orientation(image) != 1:
        stages.append(2 * _RGB * shown_pixels + (stored if file_size is None else 0))
    copies = 48 if not as_is or isinstance(image, DeepTiffFile) else 0
    tables = 8 * _MIB * _has_profile(image) + 2 * _MIB * (image.format in _LARGE_CODECS)
    return _with_margin(max(stages), *shown, copies) + tables


def array_peak(array: NDArray[Any]) -> int:
    """Bound the decoding of a caller's array."""
    height, width = array.shape[:2]
    copies = 1 if array.dtype == np.uint8 else 5
    return _with_margin(copies * array.size + 2 * _RGB * width * height, width, height, 48)


def _with_margin(size: int, width: int, height: int, copies: int) -> int:
    """Add a band's `copies`, the tables of rows, and freed blocks that the allocator keeps."""
    freed = min(size // 2, 32 * _MIB) + size // 32
    return size + freed + copies * min(width * height, BAND_PIXELS) + 64 * (width + height)


def _has_profile(image: Image.Image) -> bool:
    return bool(image.info.get("icc_profile"))


def _pixel_bytes(mode: str) -> int:
    return 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4


def _scratch(image: Image.Image, file_size: int) -> int:
    """What the reader holds at most, beside the picture that it fills."""
    pixels = image.width * image.height
    blocks = (image.width + 128) * (image.height + 128)  # As the video codecs pad it.
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        return _jpeg_scratch(image)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _tiff_scratch(image) + 2 * file_size
    if isinstance(image, DeepTiffFile):
        return image.scratch_bytes(file_size)
    if isinstance(image, PngImagePlugin.PngImageFile):
        return _png_scratch(image)
    match image.format:
        case "GIF" | "BMP":  # The ground to restore, or run lengths expanded in Python.
            return 3 * pixels * (image.mode in ("1", "L", "P"))
        case "WEBP":  # Two canvases, and a copy of one.
            return (9 if file_size else 13) * pixels + 3 * file_size
        case "AVIF":  # The header gives Pillow no depth, so assume 16-bit planes, none subsampled.
            return 5 * len(image.mode) * blocks + 8 * pixels // len(image.mode) + 3 * file_size
        case "HEIF":
            depth = 2 if image.info.get("bit_depth", 8) > 8 else 1
            return 4 * depth * len(image.getbands()) * blocks + 3 * file_size
    return 0


def _jpeg_scratch(image: JpegImagePlugin.JpegImageFile) -> int:
    metadata = 3 * sum(len(segment) + 100 for _, segment in getattr(image, "applist", ()))
    check = 12 * min(image.width * image.height, BAND_PIXELS)  # Of a file with no end marker.
    many_scans = image.has_many_scans if isinstance(image, JpegFile) else True
    if not many_scans:
        return metadata + check + 256 * image.width
    # Every coefficient is kept until the last scan, in two bytes, whatever the scale.
    samples = sum(across * down for _, across, down, _ in image.layer)
    unit = max(layer[1] for layer in image.layer) * max(layer[2] for layer in image.layer)
    return metadata + check + 2 * (image.width + 32) * (image.height + 32) * samples // unit


def _png_scratch(image: PngImagePlugin.PngImageFile) -> int:
    metadata = image.tile[0].offset - _PNG_HEADER if image.tile else 0
    inflated = min(1000 * metadata, 8 * _MIB)
    # A transparent colour of 16 bits takes a second reading, and a mask.
    keyed = image.mode == "RGB" and "transparency" in image.info
    return 4 * metadata + inflated + 5 * image.width * image.height * keyed


def _tiff_scratch(image: TiffImagePlugin.TiffImageFile) -> int:
    tags = image.tag_v2
    width = int(tags.get(TiffImagePlugin.TILEWIDTH, tags[TiffImagePlugin.IMAGEWIDTH]))
    height = int(tags[TiffImagePlugin.IMAGELENGTH])
    rows = tags.get(TiffImagePlugin.TILELENGTH) or min(
        height, tags.get(TiffImagePlugin.ROWSPERSTRIP, height)
    )
    bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    depth = max(_RGB, int(tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)) * bits // 8)
    # libtiff decodes a whole strip or tile at once, and its codecs may keep two more.
    strips = 3 * width * abs(int(rows)) * depth if image.use_load_libtiff else 0
    # Pillow turns a TIFF while it loads.
    turned = tags.get(ExifTags.Base.Orientation, 1) != 1 or "xmp" in image.info
    pieces = len(
        tags.get(TiffImagePlugin.STRIPOFFSETS) or tags.get(TiffImagePlugin.TILEOFFSETS, ())
    )
    return strips + 1000 * pieces + turned * image.width * image.height * _pixel_bytes(image.mode)

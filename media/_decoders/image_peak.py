"""Estimating from its header the peak memory that decoding an image takes, on a worker thread.

The figures for each pixel follow from what the libraries allocate, and the tests measure them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from media._decoders.bands import BAND_PIXELS
from media._decoders.deep_tiff import DeepTiffFile
from media._decoders.exif import orientation
from media._decoders.jpeg import JpegFile

_MIB = 2**20
_RGB_BYTES = 4  # Pillow holds a pixel of several channels in this many bytes.
_BAND_BYTES_PER_PIXEL = 48  # Converting a band takes this much for all of its copies.
_READ_BUFFER_BYTES = 96 * 2**10  # This covers a chunk of the file and the window that inflates it.
_PNG_HEADER_BYTES = 41  # This many come before the pixels in a file with no metadata.
_LARGE_CODECS = ("WEBP", "AVIF", "HEIF", "TIFF", DeepTiffFile.format)
_ONE_BYTE_MODES = ("1", "L", "P")


def image_peak(
    image: Image.Image, file_size: int | None, shown_size: tuple[int, int], reduction: int
) -> int:
    """Return the peak bytes of decoding an opened file, or a caller's image if no `file_size`.

    `shown_size` is its size with square pixels, and decoding divides each side by `reduction`.
    Decoding goes in stages, each of which frees its input, so the largest stage sets the peak.
    """
    shown_width, shown_height = shown_size
    shown_pixels = (shown_width // reduction + 1) * (shown_height // reduction + 1)
    stored_pixels = (image.width // reduction + 1) * (image.height // reduction + 1)
    is_from_caller = file_size is None
    is_loaded = is_from_caller and getattr(image, "fp", None) is None
    has_profile = bool(image.info.get("icc_profile"))
    needs_conversion = image.mode != "RGB" or image.has_transparency_data or has_profile

    stage_bytes = []
    stored_bytes = 0
    if not is_loaded:  # The reader loads it.
        stored_bytes = stored_pixels * _bytes_per_pixel(image.mode)
        scratch_bytes = _scratch_bytes(image, file_size or 0)
        stage_bytes.append(stored_bytes + _READ_BUFFER_BYTES + scratch_bytes)
    if needs_conversion or is_from_caller:  # It is converted or copied to RGB.
        stage_bytes.append(stored_bytes + _RGB_BYTES * stored_pixels)
    if shown_size != image.size:  # It is resized to square pixels.
        stage_bytes.append(_RGB_BYTES * (stored_pixels + shown_pixels))
    if orientation(image) != 1:  # It is rotated upright.
        kept_by_caller = stored_bytes if is_from_caller else 0
        stage_bytes.append(2 * _RGB_BYTES * shown_pixels + kept_by_caller)

    uses_bands = needs_conversion or isinstance(image, DeepTiffFile)
    peak = _with_margin(max(stage_bytes), shown_width, shown_height, uses_bands=uses_bands)
    # Colour management and the larger codecs keep tables of their own.
    if has_profile:
        peak += 8 * _MIB
    if image.format in _LARGE_CODECS:
        peak += 2 * _MIB
    return peak


def array_peak(array: NDArray[Any]) -> int:
    """Return the peak bytes of decoding a caller's array."""
    height, width = array.shape[:2]
    bytes_per_sample = 1 if array.dtype == np.uint8 else 5
    num_bytes = bytes_per_sample * array.size + 2 * _RGB_BYTES * width * height
    return _with_margin(num_bytes, width, height, uses_bands=True)


def band_bytes(num_pixels: int) -> int:
    """Return the bytes that converting an image of `num_pixels` band by band takes."""
    return _BAND_BYTES_PER_PIXEL * min(num_pixels, BAND_PIXELS)


def _with_margin(num_bytes: int, width: int, height: int, *, uses_bands: bool) -> int:
    """Add the freed memory that the allocator keeps, the tables of rows, and a band's copies."""
    kept_by_allocator = min(num_bytes // 2, 32 * _MIB) + num_bytes // 32
    row_tables = 64 * (width + height)
    band_copies = band_bytes(width * height) if uses_bands else 0
    return num_bytes + kept_by_allocator + row_tables + band_copies


def _bytes_per_pixel(mode: str) -> int:
    if mode in _ONE_BYTE_MODES:
        return 1
    if mode.startswith("I;16"):
        return 2
    return 4


def _scratch_bytes(image: Image.Image, file_size: int) -> int:
    """Return the peak bytes that the reader holds beside the image that it fills."""
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        return _jpeg_scratch_bytes(image)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _tiff_scratch_bytes(image) + 2 * file_size
    if isinstance(image, DeepTiffFile):
        return image.scratch_bytes(file_size)
    if isinstance(image, PngImagePlugin.PngImageFile):
        return _png_scratch_bytes(image)
    pixels = image.width * image.height
    padded_pixels = (image.width + 128) * (image.height + 128)  # The video codecs pad an image.
    match image.format:
        case "GIF" | "BMP":  # They hold a background to restore, or run lengths expanded in Python.
            return 3 * pixels if image.mode in _ONE_BYTE_MODES else 0
        case "WEBP":  # It holds two canvases, and a copy of one.
            bytes_per_pixel = 9 if file_size else 13
            return bytes_per_pixel * pixels + 3 * file_size
        case "AVIF":  # The header gives Pillow no depth, so assume 16-bit planes, none subsampled.
            num_channels = len(image.mode)
            return 5 * num_channels * padded_pixels + 8 * pixels // num_channels + 3 * file_size
        case "HEIF":
            bytes_per_sample = 2 if image.info.get("bit_depth", 8) > 8 else 1
            return 4 * bytes_per_sample * len(image.getbands()) * padded_pixels + 3 * file_size
    return 0


def _jpeg_scratch_bytes(image: JpegImagePlugin.JpegImageFile) -> int:
    metadata = 3 * sum(len(segment) + 100 for _, segment in getattr(image, "applist", ()))
    # A file with no end marker is checksummed band by band.
    checksum = 12 * min(image.width * image.height, BAND_PIXELS)
    if isinstance(image, JpegFile) and not image.has_many_scans:
        return metadata + checksum + 256 * image.width
    # Every coefficient is kept until the last scan, in two bytes, whatever the scale.
    sampling_factors = [(across, down) for _, across, down, _ in image.layer]
    samples_per_unit = sum(across * down for across, down in sampling_factors)
    unit_width = max(across for across, _ in sampling_factors)
    unit_height = max(down for _, down in sampling_factors)
    padded_pixels = (image.width + 32) * (image.height + 32)
    coefficients = 2 * padded_pixels * samples_per_unit // (unit_width * unit_height)
    return metadata + checksum + coefficients


def _png_scratch_bytes(image: PngImagePlugin.PngImageFile) -> int:
    metadata = image.tile[0].offset - _PNG_HEADER_BYTES if image.tile else 0
    inflated_metadata = min(1000 * metadata, 8 * _MIB)
    scratch = 4 * metadata + inflated_metadata
    if image.mode == "RGB" and "transparency" in image.info:
        # A transparent colour of 16 bits takes a second reading, and a mask.
        scratch += 5 * image.width * image.height
    return scratch


def _tiff_scratch_bytes(image: TiffImagePlugin.TiffImageFile) -> int:
    tags = image.tag_v2
    # A strip counts here as a tile that is as wide as the image.
    tile_width = int(tags.get(TiffImagePlugin.TILEWIDTH, tags[TiffImagePlugin.IMAGEWIDTH]))
    height = int(tags[TiffImagePlugin.IMAGELENGTH])
    tile_height = tags.get(TiffImagePlugin.TILELENGTH)
    if not tile_height:
        tile_height = min(height, tags.get(TiffImagePlugin.ROWSPERSTRIP, height))
    bits_per_sample = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    samples_per_pixel = int(tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1))
    bytes_per_pixel = max(_RGB_BYTES, samples_per_pixel * bits_per_sample // 8)
    offsets = tags.get(TiffImagePlugin.STRIPOFFSETS) or tags.get(TiffImagePlugin.TILEOFFSETS, ())

    scratch = 1000 * len(offsets)
    if image.use_load_libtiff:
        # libtiff decodes a whole strip or tile at once, and its codecs may keep two more.
        scratch += 3 * tile_width * abs(int(tile_height)) * bytes_per_pixel
    if tags.get(ExifTags.Base.Orientation, 1) != 1 or "xmp" in image.info:
        # Pillow rotates a TIFF while it loads, which takes a copy.
        scratch += image.width * image.height * _bytes_per_pixel(image.mode)
    return scratch

"""Finding the size at which an image is shown, if its file says that its pixels are not square.

A standard fax has 204 pixels to an inch across and 98 down, so it is shown 2.08 times as tall as
it is stored. The coarser side is always enlarged, which loses no detail. This runs on a worker
thread.
"""

import struct
from collections.abc import Mapping
from numbers import Real
from typing import Any

from PIL import ExifTags, Image, TiffImagePlugin

from media._decoders.deep_tiff import DeepTiffFile
from media._decoders.exif import exif_tags
from media._decoders.heif_boxes import primary_properties
from media._decoders.jpeg import JpegFile
from media._decoders.png import PngFile

_MIN_STRETCH = 1.02  # Less is rounding, as in 300 by 299 dpi.
_MAX_STRETCH = 4  # More is a mistake, as in 1 by 72 dpi. A scanner may have 1,200 by 300.
_MIN_DPI = 10  # A lower resolution is a placeholder.
# The keys are values of ResolutionUnit. With any other value, the resolutions give only a ratio.
_UNITS_PER_INCH = {2: 1, 3: 2.54}
_GIF_ASPECT_OFFSET = 12
_FFMPEG_CHUNK_LENGTH = 4096  # FFmpeg writes a PNG's data in chunks of this length.


def square_pixel_size(image: Image.Image, data: bytes) -> tuple[int, int]:
    """Return `image.size` with square pixels. `data` is the file that `image` was opened from."""
    aspect = _aspect(image, data) or 1.0
    if _MIN_STRETCH <= aspect <= _MAX_STRETCH:
        return round(image.width * aspect), image.height
    if _MIN_STRETCH <= 1 / aspect <= _MAX_STRETCH:
        return image.width, round(image.height / aspect)
    return image.size


def _aspect(image: Image.Image, data: bytes) -> float | None:
    """Return a pixel's width over its height, along the axes of `image.size`, if it is stated."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        aspect = _from_tags(image.tag_v2)
        is_rotated = image.tag_v2.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return _inverse(aspect) if is_rotated else aspect  # Pillow reports the upright size.
    if isinstance(image, DeepTiffFile):
        return _from_tags(image.tags)
    if isinstance(image, JpegFile):
        return _from_jfif(image.info) or _from_tags(exif_tags(image))
    if isinstance(image, PngFile):
        return _from_png(image) or _from_tags(exif_tags(image))
    match image.format:
        case "BMP":
            return _from_dpi(*image.info.get("dpi", (0, 0)))
        case "GIF":
            stated = data[_GIF_ASPECT_OFFSET]
            return (stated + 15) / 64 if stated else None
        case "AVIF" | "HEIF":
            return _from_heif(image, data)
    return _from_tags(exif_tags(image))


def _from_tags(tags: Mapping[int, Any]) -> float | None:
    """Return the pixel aspect that TIFF or EXIF tags state."""
    across = tags.get(ExifTags.Base.XResolution)
    down = tags.get(ExifTags.Base.YResolution)
    if not (isinstance(across, Real) and isinstance(down, Real)):
        return None
    units_per_inch = _UNITS_PER_INCH.get(tags.get(ExifTags.Base.ResolutionUnit, 2))
    if units_per_inch is None:
        return _ratio(float(down), float(across))
    return _from_dpi(units_per_inch * float(across), units_per_inch * float(down))


def _from_jfif(info: Mapping[Any, Any]) -> float | None:
    """Return the pixel aspect that a JPEG's JFIF header states."""
    across, down = info.get("jfif_density", (0, 0))
    # JFIF numbers the units from 0, and TIFF from 1.
    resolution_unit = info.get("jfif_unit", 0) + 1
    units_per_inch = _UNITS_PER_INCH.get(resolution_unit)
    if units_per_inch is not None:
        return _from_dpi(units_per_inch * across, units_per_inch * down)
    if across == down:  # Encoders write 1:1 when they are told nothing.
        return None
    # FFmpeg writes a pixel's width and height where the format asks for densities.
    is_from_ffmpeg = info.get("comment", b"").startswith(b"Lavc")
    return _ratio(across, down) if is_from_ffmpeg else _ratio(down, across)


def _from_png(image: PngFile) -> float | None:
    if "dpi" in image.info:
        return _from_dpi(*image.info["dpi"])
    across, down = image.info.get("aspect", (0, 0))
    # FFmpeg swaps the two as it does in a JPEG. It signs no PNG, but its chunk length shows it.
    is_from_ffmpeg = image.first_data_length == _FFMPEG_CHUNK_LENGTH
    return _ratio(across, down) if is_from_ffmpeg else _ratio(down, across)


def _from_heif(image: Image.Image, data: bytes) -> float | None:
    properties = primary_properties(data)
    if len(properties.get(b"pasp", b"")) == 8:
        aspect = _ratio(*struct.unpack(">II", properties[b"pasp"]))
    else:
        aspect = _from_tags(exif_tags(image))
    # libheif rotates the image itself, whereas Pillow reports an AVIF's rotation as orientation.
    quarter_turns = int.from_bytes(properties.get(b"irot", b"")[:1])
    return _inverse(aspect) if image.format == "HEIF" and quarter_turns % 2 else aspect


def _from_dpi(across: float, down: float) -> float | None:
    if across >= _MIN_DPI and down >= _MIN_DPI:
        return _ratio(down, across)
    return None


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if numerator > 0 and denominator > 0 else None


def _inverse(aspect: float | None) -> float | None:
    return 1 / aspect if aspect else None

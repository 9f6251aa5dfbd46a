"""Reading an image's orientation and resolution without decoding it, on a worker thread."""

from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image

_SHAPE_TAGS = (
    ExifTags.Base.Orientation,
    ExifTags.Base.XResolution,
    ExifTags.Base.YResolution,
    ExifTags.Base.ResolutionUnit,
)


def exif_tags(image: Image.Image) -> dict[int, Any]:
    """Return those EXIF tags that bear on an image's shape."""
    # `image.getexif()` would decode a PNG, and would cache its answer on a caller's image.
    metadata = Image.Image()
    metadata.info = image.info
    tags = {}
    with suppress(Exception):  # Damaged metadata fails in many ways, and the pixels are still good.
        exif = metadata.getexif()
        for tag in _SHAPE_TAGS:
            if tag in exif:
                tags[int(tag)] = exif[tag]
    return tags


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied, from 1 (upright) to 8."""
    if image.format == "TIFF":  # Pillow rotates these itself.
        return 1
    value = exif_tags(image).get(ExifTags.Base.Orientation)
    if isinstance(value, int) and 1 <= value <= 8:
        return value
    return 1

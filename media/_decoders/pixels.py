"""From a PIL image in any mode to what a viewer shows, as opaque 8-bit sRGB."""

import io
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from media._decoders.bit_depth import bands, likely_range, to_uint8

# Pillow reads a file on first use, which is not thread-safe, and a program may hand one image to
# several requests. There is nowhere on the image itself to keep a lock.
_FIRST_USE = threading.Lock()
_PALE = 180  # No level on white is below this in white lettering, even with a grey fringe.
_SHAPE_TAGS = (
    ExifTags.Base.Orientation,
    ExifTags.Base.XResolution,
    ExifTags.Base.YResolution,
    ExifTags.Base.ResolutionUnit,
)


def load_shared(image: Image.Image) -> None:
    """Load a caller's image, which other threads may be loading too."""
    with _FIRST_USE:
        image.load()


def exif_tags(image: Image.Image) -> dict[int, Any]:
    """Return those EXIF tags that bear on an image's shape, without decoding the image."""
    # `image.getexif()` would decode a PNG, and would cache its answer on a caller's image.
    metadata = Image.Image()
    metadata.info = image.info
    tags = {}
    with suppress(Exception):  # Damaged metadata fails in many ways, and the picture is still good.
        exif = metadata.getexif()
        for tag in _SHAPE_TAGS:
            if tag in exif:
                tags[int(tag)] = exif[tag]
    return tags


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation still to be applied, 1 to 8, without decoding the image."""
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    value = exif_tags(image).get(ExifTags.Base.Orientation)
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def to_rgb(image: Image.Image) -> Image.Image:
    """Return the picture as opaque sRGB: `image` itself if it already is, and never changed."""
    transform = srgb_transform(image.info.get("icc_profile"), _colour_mode(image))
    if image.mode == "RGB" and transform is None and not image.has_transparency_data:
        return image
    ground = _ground(image) if image.has_transparency_data else "white"
    page = Image.new("RGB", image.size, ground)
    for top, colour, alpha in _layers(image):
        colour = colour.convert("RGB") if transform is None else transform.apply(colour)
        page.paste(colour, (0, top), alpha)
    return page


def _ground(image: Image.Image) -> str:
    """White, unless that would hide the whole picture and black would show it."""
    darkest = 255
    on_black: list[int] = []
    for _, colour, alpha in _layers(image):
        darkest = min(darkest, *_extremes(colour, alpha, "white"))
        if darkest < _PALE:
            return "white"
        on_black += _extremes(colour, alpha, "black")
    return "black" if max(on_black) - min(on_black) > 2 * (255 - darkest) else "white"


def _extremes(colour: Image.Image, alpha: Image.Image | None, ground: str) -> tuple[int, int]:
    page = Image.new("RGB", colour.size, ground)
    page.paste(colour, mask=alpha)
    levels = np.asarray(page)
    return int(levels.min()), int(levels.max())


def _colour_mode(image: Image.Image) -> str:
    if image.mode in ("1", "L", "LA", "La") or _is_deep(image):
        return "L"
    return "CMYK" if image.mode == "CMYK" else "RGB"


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    for top, bottom in bands(*image.size):
        yield top, image.crop((0, top, image.width, bottom))


def _layers(image: Image.Image) -> Iterator[tuple[int, Image.Image, Image.Image | None]]:
    """Yield each band's top row, its colour in `_colour_mode`, and its alpha if it has any."""
    if _is_deep(image):
        yield from _deep_layers(image)
        return
    mode = _colour_mode(image)
    for top, band in _bands(image):
        alpha = None
        if image.has_transparency_data and mode != "CMYK":
            band = band.convert(f"{mode}A")
            alpha = band.getchannel("A")
        yield top, band.convert(mode), alpha


def _deep_layers(image: Image.Image) -> Iterator[tuple[int, Image.Image, Image.Image | None]]:
    """Scale grey of more than 8 bits, which Pillow's own conversion would clip."""
    black, white = 0.0, 65535.0
    if not image.mode.startswith("I;16"):
        black, white = likely_range(np.asarray(band) for _, band in _bands(image))
    key = image.info.get("transparency")
    for top, band in _bands(image):
        values = np.asarray(band)
        alpha = Image.fromarray(values != key) if isinstance(key, int) else None
        yield top, Image.fromarray(to_uint8(values, black, white)), alpha


def srgb_transform(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the conversion to sRGB, unless the profile is unusable or changes nothing."""
    if not isinstance(profile, bytes):
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    # Most profiles are one of sRGB's many spellings. A colour chart tells, where a name may not.
    depth = Image.getmodebands(mode)
    colours = bytes(level for mix in product(range(0, 256, 51), repeat=depth) for level in mix)
    chart = Image.frombytes(mode, (len(colours) // depth, 1), colours)
    change = np.asarray(transform.apply(chart), np.int16) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None

"""Converting a PIL image of any mode to the opaque 8-bit sRGB that a viewer shows.

It runs on a worker thread.
"""

import io
import threading
from collections.abc import Iterator
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from media._decoders.bands import bands
from media._decoders.bit_depth import likely_range, to_uint8

# Pillow reads a file on first use, which is not thread-safe, and a program may hand one image to
# several requests. There is nowhere on the image itself to keep a lock.
_LOAD_LOCK = threading.Lock()
# White lettering on a white background has no value below this, even with a grey fringe.
_PALE = 180


def load_shared(image: Image.Image) -> None:
    """Load a caller's image, which other threads may be loading too."""
    with _LOAD_LOCK:
        image.load()


def to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as opaque sRGB: itself if it already is, and otherwise a new image."""
    transform = srgb_transform(image.info.get("icc_profile"), _colour_mode(image))
    if image.mode == "RGB" and transform is None and not image.has_transparency_data:
        return image
    background = _choose_background(image) if image.has_transparency_data else "white"
    canvas = Image.new("RGB", image.size, background)
    for top, colour, alpha in _split_alpha(image):
        colour = colour.convert("RGB") if transform is None else transform.apply(colour)
        canvas.paste(colour, (0, top), alpha)
    return canvas


def _choose_background(image: Image.Image) -> str:
    """Return white, unless that would hide the whole image and black would show it."""
    darkest_on_white = 255
    extremes_on_black: list[int] = []
    for _, colour, alpha in _split_alpha(image):
        darkest, _ = _extremes(colour, alpha, "white")
        darkest_on_white = min(darkest_on_white, darkest)
        if darkest_on_white < _PALE:
            return "white"
        extremes_on_black.extend(_extremes(colour, alpha, "black"))
    contrast_on_white = 255 - darkest_on_white
    contrast_on_black = max(extremes_on_black) - min(extremes_on_black)
    return "black" if contrast_on_black > 2 * contrast_on_white else "white"


def _extremes(colour: Image.Image, alpha: Image.Image | None, background: str) -> tuple[int, int]:
    """Return the lowest and the highest value of a band that is drawn on `background`."""
    canvas = Image.new("RGB", colour.size, background)
    canvas.paste(colour, mask=alpha)
    values = np.asarray(canvas)
    return int(values.min()), int(values.max())


def _colour_mode(image: Image.Image) -> str:
    """Return the mode of the image's colour without its alpha, which is L, RGB or CMYK."""
    if image.mode in ("1", "L", "LA", "La") or _is_deep(image):
        return "L"
    return "CMYK" if image.mode == "CMYK" else "RGB"


def _is_deep(image: Image.Image) -> bool:
    """Say whether the image is grey with more than 8 bits a sample."""
    return image.mode.startswith(("I", "F"))


def _crop_bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    for top, bottom in bands(*image.size):
        yield top, image.crop((0, top, image.width, bottom))


def _split_alpha(image: Image.Image) -> Iterator[tuple[int, Image.Image, Image.Image | None]]:
    """Yield each band's top row, its colour in `_colour_mode`, and its alpha if it has any."""
    if _is_deep(image):
        yield from _split_deep_alpha(image)
        return
    mode = _colour_mode(image)
    for top, band in _crop_bands(image):
        alpha = None
        if image.has_transparency_data and mode != "CMYK":
            band = band.convert(f"{mode}A")
            alpha = band.getchannel("A")
        yield top, band.convert(mode), alpha


def _split_deep_alpha(image: Image.Image) -> Iterator[tuple[int, Image.Image, Image.Image | None]]:
    """Yield the bands of deep grey scaled to 8 bits, which Pillow's own conversion would clip."""
    black = 0.0
    white = 65535.0
    if not image.mode.startswith("I;16"):
        black, white = likely_range(np.asarray(band) for _, band in _crop_bands(image))
    transparent_value = image.info.get("transparency")
    for top, band in _crop_bands(image):
        values = np.asarray(band)
        alpha = None
        if isinstance(transparent_value, int):
            alpha = Image.fromarray(values != transparent_value)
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
    chart = _colour_chart(mode)
    change = np.asarray(transform.apply(chart), np.int16) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def _colour_chart(mode: str) -> Image.Image:
    """Return one row of pixels with every mix of six values in each channel."""
    colours = list(product(range(0, 256, 51), repeat=Image.getmodebands(mode)))
    return Image.frombytes(mode, (len(colours), 1), b"".join(map(bytes, colours)))

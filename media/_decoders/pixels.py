"""From a PIL image in any mode to what a viewer shows on white, as 8-bit sRGB."""

import io
import threading
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageCms

from media._pool import check_cancelled

# Pillow reads a file on first use, which is not thread-safe, and a program may hand one image to
# several requests. There is nowhere on the image itself to keep a lock.
_FIRST_USE = threading.Lock()


def load_shared(image: Image.Image) -> None:
    """Load a caller's image, which other threads may be loading too."""
    with _FIRST_USE:
        image.load()


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation still to be applied, 1 to 8, without decoding the image."""
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    # `image.getexif()` would decode a PNG, and would cache its answer on a caller's image.
    metadata = Image.Image()
    metadata.info = image.info
    try:
        value = metadata.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Damaged metadata fails in many ways, and the picture is still good.
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def to_rgb(image: Image.Image) -> Image.Image:
    """Return the picture as opaque sRGB: `image` itself if it already is, and never changed."""
    colour, alpha = _split_alpha(image)
    check_cancelled()
    colour = _to_srgb(colour, image.info.get("icc_profile"))
    if alpha is None:
        return colour
    check_cancelled()
    page = Image.new("RGB", image.size, "white")
    page.paste(colour, mask=alpha)
    return page


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    if image.mode.startswith(("I", "F")):
        return _split_deep_grey(image)
    if not image.has_transparency_data:
        return image, None
    grey = image.mode in ("1", "L", "LA", "La")
    translucent = "LA" if grey else "RGBA"
    if image.mode != translucent:
        image = image.convert(translucent)
    return image.convert("L" if grey else "RGB"), image.getchannel("A")


def _split_deep_grey(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Scale grey of more than 8 bits, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    key = image.info.get("transparency")
    alpha = Image.fromarray(values != key) if isinstance(key, int) else None
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:
        # These modes declare no range, so take the smallest usual one that holds the values.
        peak = float(levels.max())
        usual = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
        white = next((top for top in usual if peak <= top), peak)
    levels.clip(0, white, out=levels)
    levels *= 255 / white
    return Image.fromarray(levels.round(out=levels).astype(np.uint8)), alpha


def _to_srgb(image: Image.Image, profile: object) -> Image.Image:
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the conversion to sRGB, unless the profile is unusable or changes nothing."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    # Most profiles are one of sRGB's many spellings. A colour chart tells, where a name may not.
    bands = Image.getmodebands(mode)
    colours = bytes(level for mix in product(range(0, 256, 51), repeat=bands) for level in mix)
    chart = Image.frombytes(mode, (len(colours) // bands, 1), colours)
    change = np.asarray(transform.apply(chart), np.int16) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None

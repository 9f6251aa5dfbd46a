"""Measuring and decoding still images."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import MappingProxyType
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageFile

from media._decoders.formats import image_format, wrong_format
from media._decoders.pixels import load_shared, orientation, to_rgb
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, Policy, check_pixels
from media._pool import check_cancelled

ImageSource: TypeAlias = bytes | Image.Image | ArrayLike

# Readers are called directly. `Image.open` would depend on Pillow's global registry, which HEIC
# would have to be added to, and on its global size limit.
_READERS = MappingProxyType(
    {
        "JPEG": ("PIL.JpegImagePlugin", "JpegImageFile"),  # Also reads an MPO's first picture.
        "PNG": ("PIL.PngImagePlugin", "PngImageFile"),
        "GIF": ("PIL.GifImagePlugin", "GifImageFile"),
        "WebP": ("PIL.WebPImagePlugin", "WebPImageFile"),
        "BMP": ("PIL.BmpImagePlugin", "BmpImageFile"),
        "TIFF": ("PIL.TiffImagePlugin", "TiffImageFile"),
        "AVIF": ("PIL.AvifImagePlugin", "AvifImageFile"),
        "HEIC": ("pillow_heif", "HeifImageFile"),
    }
)
_TURN_UPRIGHT = MappingProxyType(
    {
        2: Image.Transpose.FLIP_LEFT_RIGHT,
        3: Image.Transpose.ROTATE_180,
        4: Image.Transpose.FLIP_TOP_BOTTOM,
        5: Image.Transpose.TRANSPOSE,
        6: Image.Transpose.ROTATE_270,
        7: Image.Transpose.TRANSVERSE,
        8: Image.Transpose.ROTATE_90,
    }
)


class ImageHeader(msgspec.Struct, frozen=True):
    """The size of an image once it is upright."""

    width: int
    height: int


def probe_image(source: ImageSource, *, policy: Policy = DEFAULT_POLICY) -> ImageHeader:
    """Return the upright size of an image and check it against the limit, decoding nothing."""
    if not isinstance(source, bytes | Image.Image):
        height, width = _checked_array(source, policy).shape[:2]
        return ImageHeader(width, height)
    with _opened(source, policy) as image:
        return ImageHeader(*_turned(image.size, orientation(image)))


def decode_image(
    source: ImageSource,
    *,
    at_least: tuple[int, int] | None = None,
    policy: Policy = DEFAULT_POLICY,
) -> Image.Image:
    """Return the picture that a viewer shows on white: upright, 8-bit RGB, without metadata.

    It is full size, except that an encoded JPEG may come back at 1/2, 1/4 or 1/8 scale if the
    upright `(width, height)` in `at_least` remains. A caller's image or array is left as it was.
    """
    if not isinstance(source, bytes | Image.Image):
        source = _from_array(_checked_array(source, policy))
    with _opened(source, policy) as image:
        turn = orientation(image)
        own_jpeg = image is not source and image.format == "JPEG"
        if own_jpeg and at_least is not None:
            image.draft(None, _turned((max(at_least[0], 1), max(at_least[1], 1)), turn))
        if isinstance(source, bytes):
            _load(image, source)
        else:
            load_shared(image)
        picture = to_rgb(image)
        check_cancelled()
        if turn != 1:
            picture = picture.transpose(_TURN_UPRIGHT[turn])
        if picture is image and not own_jpeg:
            picture = picture.copy()  # The caller's image, or one tied to its decoder's buffers.
    picture.info = {}  # Or a later step might apply the orientation or the profile again.
    return picture


class _Blocks(io.BytesIO):
    """A file that stops a cancelled job whenever Pillow asks for its next block."""

    def read(self, size: int | None = -1, /) -> bytes:
        check_cancelled()
        return super().read(size)


@contextmanager
def _opened(source: bytes | Image.Image, policy: Policy) -> Iterator[Image.Image]:
    """Give the image with its size checked, and report any failure on it as bad input."""
    name = "PIL"
    if isinstance(source, bytes):
        name = image_format(source) or ""
        if not name:
            raise wrong_format(source, "an image")
        module, attribute = _READERS[name]
        reader = getattr(import_module(module), attribute)
    try:
        image = reader(_Blocks(source)) if isinstance(source, bytes) else source
        if 0 in image.size:
            raise MediaError("the image is empty")
        check_pixels(image.width, image.height, "image", policy)
        yield image
    except MediaError:
        raise
    except Image.DecompressionBombError as error:
        raise MediaError("the image is over the decoder's limit on pixels") from error
    except Exception as error:  # Pillow's readers fail with nearly every built-in type.
        raise MediaError(f"the {name} image is truncated or damaged") from error


def _turned(size: tuple[int, int], turn: int) -> tuple[int, int]:
    return (size[1], size[0]) if turn >= 5 else size


def _load(image: Image.Image, data: bytes) -> None:
    size = image.size
    if image.format == "PNG" and "transparency" in image.info:
        assert isinstance(image, ImageFile.ImageFile)
        _load_keyed_png(image, data)
    else:
        image.load()
    if image.size != size:  # Memory and tokens were reserved from the header.
        raise MediaError("the image is damaged: its size differs from its header")


def _load_keyed_png(image: ImageFile.ImageFile, data: bytes) -> None:
    """Load a PNG with a transparent colour. Pillow rescales the pixels but not that colour."""
    layout, key = image.tile[0].args, image.info["transparency"]
    image.load()
    if layout in ("L;2", "L;4"):
        top = 3 if layout == "L;2" else 15
        image.info["transparency"] = (key & top) * 255 // top
    elif layout == "RGB;16B":
        # Pillow kept the high bytes. Reading the file as little-endian gives the low ones.
        low = type(image)(_Blocks(data))
        low.tile = [low.tile[0]._replace(args="RGB;16L")]
        high_key, low_key = np.divmod(key, 256)
        opaque = ((np.asarray(image) != high_key) | (np.asarray(low) != low_key)).any(axis=2)
        del image.info["transparency"]
        image.putalpha(Image.fromarray(opaque))


def _checked_array(source: object, policy: Policy) -> NDArray[Any]:
    if not hasattr(source, "__array__"):
        raise MediaError(f"expected image bytes, a PIL image or an array, not {_kind(source)}")
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MediaError(f"this {_kind(source)} cannot be read as a numpy array") from error
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise MediaError(
            f"an image array must be HxW or HxWxC with 1 to 4 channels, not {array.shape}"
        )
    if array.dtype.kind not in "bf" and array.dtype.name not in ("uint8", "uint16"):
        raise MediaError(
            f"an image array must hold uint8, uint16, bool or floats in 0..1, not {array.dtype}"
        )
    check_pixels(array.shape[1], array.shape[0], "image", policy)
    return array


def _kind(value: object) -> str:
    return type(value).__name__


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.dtype.kind == "f" and not (array.min() >= 0 and array.max() <= 1):
        raise MediaError("an image array of floats must hold values in 0..1")
    if array.dtype != np.uint8:
        scale = 255 / 65535 if array.dtype.kind == "u" else 255
        array = np.multiply(array, scale, dtype=np.float32).round().astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)

"""Measuring and decoding still images."""

from types import MappingProxyType
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from media._decoders.image_peak import array_peak, image_peak
from media._decoders.jpeg import JpegFile
from media._decoders.pixel_aspect import square_pixel_size
from media._decoders.pixels import load_shared, orientation, to_rgb
from media._decoders.png import PngFile
from media._decoders.readers import open_image
from media._decoders.tiff_pages import TiffPage
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, Policy, check_pixels
from media._pool import check_cancelled

ImageSource: TypeAlias = bytes | TiffPage | Image.Image | ArrayLike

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
    """The size of an image as it is shown. Headers of the same size are equal.

    `peak_bytes` is the most memory that `decode_image` needs for it, the result included.
    """

    width: int
    height: int
    peak_bytes: int = 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ImageHeader):
            return NotImplemented
        return (self.width, self.height) == (other.width, other.height)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.width, self.height))


def probe_image(source: ImageSource, *, policy: Policy = DEFAULT_POLICY) -> ImageHeader:
    """Return the upright size of an image and check it against the limits, decoding nothing."""
    if not isinstance(source, bytes | TiffPage | Image.Image):
        array = _checked_array(source, policy)
        return ImageHeader(array.shape[1], array.shape[0], array_peak(array))
    with open_image(source, policy) as image:
        file = _file_of(source)
        size = _shown_size(image, file, policy)
        file_size = None if file is None else len(file)
        peak = image_peak(image, file_size, size, _least_scale(size, policy))
        return ImageHeader(*_turned(size, orientation(image)), peak)


def decode_image(
    source: ImageSource,
    *,
    at_least: tuple[int, int] | None = None,
    policy: Policy = DEFAULT_POLICY,
) -> Image.Image:
    """Return the picture that a viewer shows: upright, opaque, 8-bit RGB, without metadata.

    A file's pixels are made square. It is full size, except that an encoded JPEG may come back at
    1/2, 1/4 or 1/8 scale if the upright `(width, height)` in `at_least` remains, and is at least
    halved if it is over `max_pixels`. A caller's image or array is left as it was.
    """
    picture, size, turn = _as_stored(source, at_least, policy)
    check_cancelled()
    if picture.size != size:
        picture = picture.resize(size, Image.Resampling.BICUBIC)
        check_cancelled()
    if turn != 1:
        picture = picture.transpose(_TURN_UPRIGHT[turn])
    elif picture is source:
        picture = picture.copy()
    picture.info = {}  # Or a later step might apply the orientation or the profile again.
    return picture


def _as_stored(
    source: ImageSource, at_least: tuple[int, int] | None, policy: Policy
) -> tuple[Image.Image, tuple[int, int], int]:
    """Return the RGB picture, its size with square pixels, and its orientation.

    The reader's memory is freed on return.
    """
    if not isinstance(source, bytes | TiffPage | Image.Image):
        source = _from_array(_checked_array(source, policy))
    with open_image(source, policy) as image:
        turn = orientation(image)
        if image is source:
            load_shared(image)
            return to_rgb(image), image.size, turn
        shown = _shown_size(image, _file_of(source), policy)
        if isinstance(image, JpegFile):
            shown = _draft(image, shown, _turned(at_least, turn) if at_least else shown, policy)
        size = image.size
        if isinstance(image, JpegFile | PngFile):
            image.load_whole()
        else:
            image.load()
        if image.size != size:  # Memory and tokens were reserved from the header.
            raise MediaError("the image is damaged: its size differs from its header")
        return to_rgb(_Detached(image)), shown, turn


class _Detached(Image.Image):
    """The same pixels, with no tie to the reader. It sets what Pillow asks of a plugin."""

    def __init__(self, image: Image.Image) -> None:
        super().__init__()
        self.im, self._mode, self._size = image.im, image.mode, image.size
        self.palette, self.info = image.palette, image.info


def _file_of(source: bytes | TiffPage | Image.Image) -> bytes | None:
    if isinstance(source, TiffPage):
        return source.data
    return source if isinstance(source, bytes) else None


def _shown_size(image: Image.Image, file: bytes | None, policy: Policy) -> tuple[int, int]:
    """Return the size with square pixels, checked against the limits.

    A caller's image is taken as it is, because Pillow keeps its old resolution when it is resized.
    """
    if file is None:
        return image.size
    size = square_pixel_size(image, file)
    check_pixels(*size, "image", policy, reducible=isinstance(image, JpegFile))
    return size


def _draft(
    image: JpegFile, shown: tuple[int, int], at_least: tuple[int, int], policy: Policy
) -> tuple[int, int]:
    """Have a JPEG decoded at the smallest scale that leaves `at_least`. Return `shown` at it."""
    spare = min(shown[0] // max(at_least[0], 1), shown[1] // max(at_least[1], 1))
    spare = min(max(spare, _least_scale(shown, policy)), *image.size)
    scale = max(each for each in (1, 2, 4, 8) if each <= spare)
    image.draft(None, (image.width // scale, image.height // scale))
    return -(-shown[0] // scale), -(-shown[1] // scale)


def _least_scale(size: tuple[int, int], policy: Policy) -> int:
    return 1 if size[0] * size[1] <= policy.max_pixels else 2


def _turned(size: tuple[int, int], turn: int) -> tuple[int, int]:
    return (size[1], size[0]) if turn >= 5 else size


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
        array = np.multiply(array, scale, dtype=np.float32)
        array = array.round(out=array).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)

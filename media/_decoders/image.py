"""Measuring and decoding still images, on a worker thread."""

import math
from types import MappingProxyType
from typing import TypeAlias

import msgspec
from numpy.typing import ArrayLike
from PIL import Image

from media._decoders.exif import orientation
from media._decoders.image_arrays import array_to_image, checked_array
from media._decoders.image_peak import array_peak, image_peak
from media._decoders.jpeg import JpegFile
from media._decoders.pixel_aspect import square_pixel_size
from media._decoders.pixels import load_shared, to_rgb
from media._decoders.png import PngFile
from media._decoders.readers import open_image
from media._decoders.tiff_pages import TiffPage
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, Policy, check_pixels
from media._pool import check_cancelled

ImageSource: TypeAlias = bytes | TiffPage | Image.Image | ArrayLike

_TRANSPOSE_BY_ORIENTATION = MappingProxyType(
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

    `peak_bytes` is the peak memory that `decode_image` needs for it, the result included.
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
        array = checked_array(source, policy)
        height, width = array.shape[:2]
        return ImageHeader(width, height, peak_bytes=array_peak(array))
    with open_image(source, policy) as image:
        file = _file_bytes(source)
        shown_size = _shown_size(image, file, policy)
        file_size = None if file is None else len(file)
        peak_bytes = image_peak(image, file_size, shown_size, _min_reduction(shown_size, policy))
        width, height = _oriented_size(shown_size, orientation(image))
        return ImageHeader(width, height, peak_bytes=peak_bytes)


def decode_image(
    source: ImageSource,
    *,
    at_least: tuple[int, int] | None = None,
    policy: Policy = DEFAULT_POLICY,
) -> Image.Image:
    """Return the image that a viewer shows: upright, opaque, 8-bit RGB, without metadata.

    A file's pixels are made square. It is full size, except that an encoded JPEG may come back at
    1/2, 1/4 or 1/8 scale if the upright `(width, height)` in `at_least` remains, and is at least
    halved if it is over `max_pixels`. A caller's image or array is left as it was.
    """
    image, size, exif_orientation = _decode_as_stored(source, at_least, policy)
    check_cancelled()
    if image.size != size:
        image = image.resize(size, Image.Resampling.BICUBIC)
        check_cancelled()
    if exif_orientation != 1:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[exif_orientation])
    elif image is source:
        image = image.copy()
    image.info = {}  # Otherwise a later step might apply the orientation or the profile again.
    return image


def _decode_as_stored(
    source: ImageSource, at_least: tuple[int, int] | None, policy: Policy
) -> tuple[Image.Image, tuple[int, int], int]:
    """Return the RGB image, its size with square pixels, and its orientation.

    The reader's memory is freed on return.
    """
    if not isinstance(source, bytes | TiffPage | Image.Image):
        source = array_to_image(checked_array(source, policy))
    with open_image(source, policy) as image:
        exif_orientation = orientation(image)
        if image is source:
            load_shared(image)
            return to_rgb(image), image.size, exif_orientation
        shown_size = _shown_size(image, _file_bytes(source), policy)
        if isinstance(image, JpegFile):
            min_size = _oriented_size(at_least, exif_orientation) if at_least else shown_size
            shown_size = _draft(image, shown_size, min_size, policy)
        header_size = image.size
        if isinstance(image, JpegFile | PngFile):
            image.load_whole()
        else:
            image.load()
        if image.size != header_size:  # Memory and tokens were reserved from the header.
            raise MediaError("the image is damaged: its size differs from its header")
        return to_rgb(_DetachedImage(image)), shown_size, exif_orientation


class _DetachedImage(Image.Image):
    """An image that shares a reader's pixels, but does not keep the reader alive."""

    def __init__(self, image: Image.Image) -> None:
        super().__init__()
        # These are the attributes that Pillow asks a plugin to set.
        self.im = image.im
        self._mode = image.mode
        self._size = image.size
        self.palette = image.palette
        self.info = image.info


def _file_bytes(source: bytes | TiffPage | Image.Image) -> bytes | None:
    """Return the encoded file behind `source`, or None if it is a caller's image."""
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
    image: JpegFile, shown_size: tuple[int, int], min_size: tuple[int, int], policy: Policy
) -> tuple[int, int]:
    """Set a JPEG to decode at the smallest scale that leaves `min_size`.

    Return `shown_size` at that scale.
    """
    width, height = shown_size
    min_width, min_height = min_size
    max_reduction = min(width // max(min_width, 1), height // max(min_height, 1))
    max_reduction = max(max_reduction, _min_reduction(shown_size, policy))
    max_reduction = min(max_reduction, image.width, image.height)  # No side may shrink to nothing.
    reduction = max(factor for factor in (1, 2, 4, 8) if factor <= max_reduction)
    image.draft(None, (image.width // reduction, image.height // reduction))
    return math.ceil(width / reduction), math.ceil(height / reduction)


def _min_reduction(size: tuple[int, int], policy: Policy) -> int:
    """Return the factor by which each side must shrink, which is 2 over `max_pixels`."""
    width, height = size
    return 1 if width * height <= policy.max_pixels else 2


def _oriented_size(size: tuple[int, int], exif_orientation: int) -> tuple[int, int]:
    """Return `size` with its sides swapped if the orientation swaps them."""
    width, height = size
    return (height, width) if exif_orientation >= 5 else size

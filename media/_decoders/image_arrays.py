"""Checking an array that a caller passes as an image, and converting it, on a worker thread."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from media._errors import MediaError
from media._policy import Policy, check_pixels


def checked_array(source: object, policy: Policy) -> NDArray[Any]:
    """Return `source` as a numpy array, if its shape, dtype and size are those of an image."""
    type_name = type(source).__name__
    if not hasattr(source, "__array__"):
        raise MediaError(f"expected image bytes, a PIL image or an array, not {type_name}")
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MediaError(f"this {type_name} cannot be read as a numpy array") from error
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)
    if array.size == 0 or not has_image_shape:
        raise MediaError(
            f"an image array must be HxW or HxWxC with 1 to 4 channels, not {array.shape}"
        )
    if array.dtype.kind not in "bf" and array.dtype.name not in ("uint8", "uint16"):
        raise MediaError(
            f"an image array must hold uint8, uint16, bool or floats in 0..1, not {array.dtype}"
        )
    height, width = array.shape[:2]
    check_pixels(width, height, "image", policy)
    return array


def array_to_image(array: NDArray[Any]) -> Image.Image:
    """Convert an array from `checked_array` to an image of 8 bits a sample."""
    # A NaN fails both comparisons, so it is refused too.
    if array.dtype.kind == "f" and not (array.min() >= 0 and array.max() <= 1):
        raise MediaError("an image array of floats must hold values in 0..1")
    if array.dtype != np.uint8:
        scale = 255 / 65535 if array.dtype.kind == "u" else 255
        array = np.multiply(array, scale, dtype=np.float32)
        array.round(out=array)
        array = array.astype(np.uint8)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    return Image.fromarray(array)

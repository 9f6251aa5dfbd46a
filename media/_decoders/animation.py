"""Animated WebP as video. FFmpeg cannot decode it, so Pillow does."""

from collections.abc import Generator, Iterable

import numpy as np
from numpy.typing import NDArray

from media._decoders.formats import image_format, wrong_format
from media._decoders.pixels import to_rgb
from media._decoders.readers import open_image
from media._errors import MediaError
from media._policy import Policy
from media._pool import check_cancelled

# Only decoding tells a frame's length, and that comes before any memory is reserved.
_MAX_FRAME = 9_000_000
_MAX_TOTAL = 2_000_000_000


def is_webp(data: bytes) -> bool:
    """Say whether `data` is for this module rather than for FFmpeg."""
    return image_format(data) == "WebP"


def webp_timing(data: bytes, policy: Policy) -> tuple[tuple[int, int], list[int]]:
    """Return the size, and the milliseconds for which each frame is shown."""
    with open_image(data, policy, animation=True) as image:
        count, pixels = getattr(image, "n_frames", 1), image.width * image.height
        if count == 1:
            raise wrong_format(data, "a video")
        if pixels > _MAX_FRAME or count * pixels > _MAX_TOTAL:
            raise MediaError(
                f"the animated WebP is over the limit of {_MAX_FRAME:,} pixels in a frame, "
                f"or {_MAX_TOTAL:,} in all"
            )
        lengths = []
        for index in range(count):
            check_cancelled()
            image.seek(index)
            image.load()
            length = image.info["duration"]
            lengths.append(length if length > 10 else 100)  # As browsers show it.
        return image.size, lengths


def webp_frames(
    data: bytes, indices: Iterable[int], policy: Policy
) -> Generator[tuple[int, NDArray[np.uint8]]]:
    """Yield the frames at `indices`, which ascend."""
    with open_image(data, policy, animation=True) as image:
        for index in indices:
            for passed in range(image.tell(), index + 1):  # Each is drawn over those before it.
                check_cancelled()
                image.seek(passed)
                image.load()
            yield index, np.array(to_rgb(image))

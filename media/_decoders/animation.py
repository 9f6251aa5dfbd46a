"""Decoding an animated WebP as video, on a worker thread. FFmpeg cannot, so Pillow does it."""

from collections.abc import Generator, Iterable

import numpy as np
from numpy.typing import NDArray

from media._decoders.formats import image_format, wrong_format
from media._decoders.pixels import to_rgb
from media._decoders.readers import open_image
from media._errors import MediaError
from media._policy import Policy
from media._pool import check_cancelled

# Only decoding tells a frame's duration, so the probe decodes before any memory is reserved.
_MAX_FRAME_PIXELS = 9_000_000
_MAX_TOTAL_PIXELS = 2_000_000_000


def is_webp(data: bytes) -> bool:
    """Say whether `data` is for this module rather than for FFmpeg."""
    return image_format(data) == "WebP"


def webp_timing(data: bytes, policy: Policy) -> tuple[tuple[int, int], list[int]]:
    """Return the size, and the milliseconds for which each frame is shown."""
    with open_image(data, policy, animation=True) as image:
        num_frames = getattr(image, "n_frames", 1)
        pixels = image.width * image.height
        if num_frames == 1:
            raise wrong_format(data, "a video")
        if pixels > _MAX_FRAME_PIXELS or num_frames * pixels > _MAX_TOTAL_PIXELS:
            raise MediaError(
                f"the animated WebP is over the limit of {_MAX_FRAME_PIXELS:,} pixels in a frame, "
                f"or {_MAX_TOTAL_PIXELS:,} in all"
            )
        durations_ms = []
        for index in range(num_frames):
            check_cancelled()
            image.seek(index)
            image.load()
            duration_ms = image.info["duration"]
            if duration_ms <= 10:
                duration_ms = 100  # Browsers show such a frame for this long.
            durations_ms.append(duration_ms)
        return image.size, durations_ms


def webp_frames(
    data: bytes, indices: Iterable[int], policy: Policy
) -> Generator[tuple[int, NDArray[np.uint8]]]:
    """Yield the index and the RGB pixels of each frame at `indices`, which must ascend."""
    with open_image(data, policy, animation=True) as image:
        for index in indices:
            # No frame can be skipped, because each is drawn over those before it.
            for position in range(image.tell(), index + 1):
                check_cancelled()
                image.seek(position)
                image.load()
            yield index, np.array(to_rgb(image))

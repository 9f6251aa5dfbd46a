"""Samples of more than 8 bits as 8-bit levels, a band of rows at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from media._pool import check_cancelled

BAND_PIXELS = 2**18  # Pixels converted at once, so that no step needs a copy of the whole picture.


def bands(width: int, height: int) -> Iterator[tuple[int, int]]:
    """Yield the top and bottom of each band of a picture."""
    rows = max(1, BAND_PIXELS // width)
    for top in range(0, height, rows):
        check_cancelled()
        yield top, min(top + rows, height)


def likely_range(parts: Iterable[NDArray[Any]]) -> tuple[float, float]:
    """Return black and white for samples that declare neither: floats, signed and 32-bit values."""
    low, high, usual = 0.0, 0.0, [255.0]
    for part in parts:
        finite = np.isfinite(part)
        low = min(low, float(part.min(where=finite, initial=0)))
        high = max(high, float(part.max(where=finite, initial=0)))
        if part.dtype.kind == "f":
            usual = [1.0, 255.0, 65535.0]
        else:
            usual = [255.0, min(65535.0, float(np.iinfo(part.dtype).max))]
    if usual[0] == 1 and low >= -0.25 and high <= 2:  # Sharpening and highlights overshoot.
        return 0, 1
    if low < 0:
        return low, high
    white = next((top for top in usual if high <= top), high)
    return 0, white if white == usual[0] or high > white / 16 else high


def to_uint8(samples: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """Scale `samples` so that `black` is 0 and `white` is 255."""
    with np.errstate(all="ignore"):
        levels = samples.astype(np.float64)
        levels -= black
        levels *= 255 / (white - black)
    np.nan_to_num(levels, copy=False).clip(0, 255, out=levels)
    return levels.round(out=levels).astype(np.uint8)

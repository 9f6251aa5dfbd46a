"""Scaling samples of more than 8 bits down to 8 bits, on a worker thread."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def likely_range(parts: Iterable[NDArray[Any]]) -> tuple[float, float]:
    """Return black and white for samples that declare neither: floats, signed and 32-bit values.

    White is the first usual value (1, 255 or 65535) that no sample exceeds. The samples' own range
    is used instead if some are negative, or if that white would leave the image nearly black.
    """
    lowest = 0.0
    highest = 0.0
    is_float = False
    usual_whites = [255.0]
    for part in parts:
        finite = np.isfinite(part)
        lowest = min(lowest, float(part.min(where=finite, initial=0)))
        highest = max(highest, float(part.max(where=finite, initial=0)))
        is_float = part.dtype.kind == "f"
        if is_float:
            usual_whites = [1.0, 255.0, 65535.0]
        else:
            usual_whites = [255.0, min(65535.0, float(np.iinfo(part.dtype).max))]
    if is_float and lowest >= -0.25 and highest <= 2:  # Sharpening and highlights overshoot.
        return 0, 1
    if lowest < 0:
        return lowest, highest
    white = next((usual for usual in usual_whites if highest <= usual), highest)
    if white == usual_whites[0] or highest > white / 16:
        return 0, white
    return 0, highest


def to_uint8(samples: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """Scale `samples` so that `black` is 0 and `white` is 255."""
    with np.errstate(all="ignore"):
        scaled = samples.astype(np.float64)
        scaled -= black
        scaled *= 255 / (white - black)
    np.nan_to_num(scaled, copy=False)
    scaled.clip(0, 255, out=scaled)
    scaled.round(out=scaled)
    return scaled.astype(np.uint8)

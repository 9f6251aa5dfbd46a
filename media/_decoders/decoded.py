"""Decoded video and audio, which workers hand back. A decoded image is a plain PIL image."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray


class Audio(msgspec.Struct, frozen=True):
    """Mono audio, as a flat array of samples that are nominally in -1..1."""

    samples: NDArray[np.float32]
    sample_rate: int


class Video(msgspec.Struct, frozen=True):
    """The frames sampled from a clip, stacked on the first axis.

    `timestamps` (seconds from the clip's first frame) and `frame_indices` have one entry for each
    frame. `fps`, `duration` and `total_frames` describe the whole clip.
    """

    frames: NDArray[Any]
    timestamps: tuple[float, ...]
    frame_indices: tuple[int, ...]
    fps: float
    duration: float
    total_frames: int
    audio: Audio | None = None

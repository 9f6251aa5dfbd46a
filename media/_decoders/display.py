"""Converting a stored video frame to what a player shows, on a worker thread.

The result has square pixels, is upright, and is in 8-bit sRGB.
"""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from media._decoders.hdr import HLG, PQ, tone_map
from media._decoders.pixels import to_rgb
from media._errors import MediaError

if TYPE_CHECKING:
    from av.video.frame import VideoFrame

_MAX_STRETCH = 16  # A pixel that is said to be longer than this is a mistake.


class DisplayTransform(msgspec.Struct, frozen=True):
    """The steps that turn a stored frame into the shown one.

    The frame is scaled to `size`, mirrored left to right if `mirrored`, and then rotated
    anticlockwise by `degrees`.
    """

    size: tuple[int, int]
    mirrored: bool = False
    degrees: int = 0

    def shown_size(self) -> tuple[int, int]:
        """Return the width and height of the box that encloses the rotated frame."""
        width, height = self.size
        angle = math.radians(self.degrees)
        cos = abs(math.cos(angle))
        sin = abs(math.sin(angle))
        return round(width * cos + height * sin), round(width * sin + height * cos)


def display_transform(frame: VideoFrame, pixel_aspect: float) -> DisplayTransform:
    """Read how the clip that starts with `frame` is to be shown. An unknown aspect is 0."""
    width = frame.width
    if 1 / _MAX_STRETCH <= pixel_aspect <= _MAX_STRETCH:
        width = max(1, round(width * pixel_aspect))
    size = (width, frame.height)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return DisplayTransform(size)
    # The matrix is 3x3, and its top left corner [[a, b], [c, d]] rotates and mirrors. Any stretch
    # in it is in `pixel_aspect` already.
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    determinant = a * d - b * c
    mirrored = determinant < 0
    angle = math.atan2(b, -a) if mirrored else math.atan2(-b, a)
    return DisplayTransform(size, mirrored=mirrored, degrees=round(math.degrees(angle)) % 360)


def is_hdr(frame: VideoFrame) -> bool:
    """Say whether the frame needs tone mapping."""
    return frame.color_trc in (PQ, HLG)


def has_alpha(frame: VideoFrame) -> bool:
    """Say whether the frame may be transparent."""
    return frame.format.has_palette or any(part.is_alpha for part in frame.format.components)


class FrameConverter:
    """A converter for the frames of one clip, which keeps FFmpeg's tables from one to the next."""

    def __init__(self, transform: DisplayTransform) -> None:
        from av.video.reformatter import VideoReformatter

        self._transform = transform
        self._reformatter = VideoReformatter()

    def convert(self, frame: VideoFrame) -> NDArray[np.uint8]:
        """Return the frame as it is shown, in a contiguous and writable HxWx3 array."""
        try:
            pixels = self._to_srgb(frame)
        except Exception as error:
            raise MediaError("the video's pixel format is not supported") from error
        if pixels.shape[2] == 4:
            pixels = _remove_alpha(pixels)
        if self._transform.mirrored:
            pixels = pixels[:, ::-1]
        pixels = self._rotate(pixels)
        return np.require(pixels, requirements=["C", "W"])

    def _to_srgb(self, frame: VideoFrame) -> NDArray[np.uint8]:
        """Return the scaled frame in 8-bit sRGB, with a fourth channel if it may have alpha."""
        if is_hdr(frame):
            signal = self._scale(frame, "rgba64le" if has_alpha(frame) else "rgb48le")
            return tone_map(signal, frame.color_trc, frame.color_primaries)
        return self._scale(frame, "rgba" if has_alpha(frame) else "rgb24")

    def _scale(self, frame: VideoFrame, pixel_format: str) -> NDArray[Any]:
        width, height = self._transform.size
        scaled = self._reformatter.reformat(frame, width, height, pixel_format, threads=1)
        return scaled.to_ndarray()

    def _rotate(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        degrees = self._transform.degrees
        if degrees % 90 == 0:
            return np.rot90(pixels, degrees // 90)
        rotated = Image.fromarray(pixels).rotate(degrees, Image.Resampling.BILINEAR, expand=True)
        # Pillow rounds the size outwards, so it may differ from the header's.
        return np.asarray(rotated.resize(self._transform.shown_size()))


def _remove_alpha(rgba: NDArray[np.uint8]) -> NDArray[np.uint8]:
    is_opaque = rgba[..., 3].min() == 255
    if is_opaque:
        return rgba[..., :3]
    return np.asarray(to_rgb(Image.fromarray(rgba)))

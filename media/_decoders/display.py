"""From a stored video frame to what a player shows: square pixels, upright, 8-bit sRGB."""

from __future__ import annotations

import math
import struct
from fractions import Fraction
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
    """A frame is scaled to `size`, perhaps mirrored left to right, and turned anticlockwise."""

    size: tuple[int, int]
    mirrored: bool = False
    degrees: int = 0

    def shown_size(self) -> tuple[int, int]:
        width, height = self.size
        cos, sin = (abs(part(math.radians(self.degrees))) for part in (math.cos, math.sin))
        return round(width * cos + height * sin), round(width * sin + height * cos)


def display_transform(frame: VideoFrame, pixel_aspect: Fraction | None) -> DisplayTransform:
    """Read how the clip that starts with `frame` is to be shown."""
    width = frame.width
    if pixel_aspect and 1 / _MAX_STRETCH <= pixel_aspect <= _MAX_STRETCH:
        width = max(1, round(width * pixel_aspect))
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return DisplayTransform((width, frame.height))
    # Any stretch in the matrix is in `pixel_aspect` already.
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    mirrored = a * d < b * c
    angle = math.atan2(b, -a) if mirrored else math.atan2(-b, a)
    return DisplayTransform((width, frame.height), mirrored, round(math.degrees(angle)) % 360)


def is_hdr(frame: VideoFrame) -> bool:
    """Say whether the frame needs tone mapping."""
    return frame.color_trc in (PQ, HLG)


def has_alpha(frame: VideoFrame) -> bool:
    """Say whether the frame may be transparent."""
    return frame.format.has_palette or any(part.is_alpha for part in frame.format.components)


class FrameConverter:
    """Converts the frames of one clip. It keeps FFmpeg's tables from one to the next."""

    def __init__(self, layout: DisplayTransform) -> None:
        from av.video.reformatter import VideoReformatter

        self._layout = layout
        self._reformatter = VideoReformatter()

    def show(self, frame: VideoFrame) -> NDArray[np.uint8]:
        try:
            pixels = self._to_srgb(frame)
        except Exception as error:
            raise MediaError("the video's pixel format is not supported") from error
        if pixels.shape[2] == 4:
            opaque = pixels[..., 3].min() == 255
            pixels = pixels[..., :3] if opaque else np.asarray(to_rgb(Image.fromarray(pixels)))
        if self._layout.mirrored:
            pixels = pixels[:, ::-1]
        turns, tilt = divmod(self._layout.degrees, 90)
        pixels = self._tilted(pixels) if tilt else np.rot90(pixels, turns)
        return np.require(pixels, requirements=["C", "W"])

    def _to_srgb(self, frame: VideoFrame) -> NDArray[np.uint8]:
        formats = ("rgb48le", "rgba64le") if is_hdr(frame) else ("rgb24", "rgba")
        converted = self._reformatter.reformat(
            frame, *self._layout.size, formats[has_alpha(frame)], threads=1
        )
        pixels: NDArray[Any] = converted.to_ndarray()
        return tone_map(pixels, frame.color_trc, frame.color_primaries) if is_hdr(frame) else pixels

    def _tilted(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        turned = Image.fromarray(pixels).rotate(
            self._layout.degrees, Image.Resampling.BILINEAR, expand=True
        )
        return np.asarray(turned.resize(self._layout.shown_size()))  # Pillow rounds outwards.

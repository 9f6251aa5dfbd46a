"""The most memory that decoding a video takes, beside the frames that are kept."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING

from media._decoders.bit_depth import BAND_PIXELS
from media._decoders.display import DisplayTransform, has_alpha, is_hdr
from media._errors import MediaError

if TYPE_CHECKING:
    from av.video.frame import VideoFrame

_MIB = 2**20
# The frames that a decoder may hold: those that its standard lets a stream refer to, the one in
# progress and those on their way out. A stream need not say beforehand how many it uses.
_HELD = MappingProxyType({"h264": 20, "hevc": 20, "vvc": 20, "vp9": 12, "libdav1d": 14, "av1": 14})
_HELD_BY_OTHERS = 7
_MOST_REFERRED = 6 * 35_651_584  # Pixels, at the highest level of either H.264 or HEVC.
_ORDINARY = 40 * _MIB  # A frame of 4K at 10 bits, to which any stream may grow.


def frame_bytes(frame: VideoFrame) -> int:
    """Return the size of a decoded frame, with its padding and its motion vectors."""
    pixels = (frame.width + 64) * (frame.height + 64)
    return pixels * (frame.format.padded_bits_per_pixel + 6) // 8


def video_peak(
    codec: str,
    first: VideoFrame,
    largest: int,
    layout: DisplayTransform,
    count: int,
    packet_size: int,
) -> int:
    """Bound a clip of `count` frames, from the bytes of its `largest` frame and longest packet."""
    held = min(_HELD.get(codec, _HELD_BY_OTHERS), count + 2)
    if codec in ("h264", "hevc"):
        held = min(held, max(6, _MOST_REFERRED // (first.width * first.height)) + 4)
    decoder = largest * held
    width, height = layout.shown_size()
    # The converted frame, its upright copy, and the frame before it, which the caller still holds.
    copies = 10 + 12 * has_alpha(first) + 12 * bool(layout.degrees % 90) + 8 * is_hdr(first)
    pixels = max(width * height, first.width * first.height)
    index = 200 * count  # The container's, and our sets of stamps.
    return decoder + copies * pixels + _margin(pixels) + 4 * packet_size + index


def check_growth(frame: VideoFrame, peak: int) -> None:
    """Stop at a frame that is far larger than any that the clip's `peak` was reckoned from."""
    if peak and frame_bytes(frame) > max(peak // 3, _ORDINARY):
        raise MediaError(f"the video's frames grow midway to {frame.width}x{frame.height}")


def webp_peak(width: int, height: int, file_size: int) -> int:
    """Bound an animated WebP: libwebp's canvases, Pillow's copies and ours."""
    return 36 * width * height + _margin(width * height) + 3 * file_size


def _margin(pixels: int) -> int:
    return 48 * min(pixels, BAND_PIXELS) + 8 * _MIB

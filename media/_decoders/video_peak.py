"""Estimating the peak memory that decoding a video takes, beside the frames that are kept.

It runs on a worker thread.
"""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING

from media._decoders.display import DisplayTransform, has_alpha, is_hdr
from media._decoders.image_peak import band_bytes
from media._errors import MediaError

if TYPE_CHECKING:
    from av.video.frame import VideoFrame

_MIB = 2**20
INDEX_BYTES_PER_FRAME = 200  # This covers the container's index and our sets of timestamps.
# A decoder may buffer the frames that its standard lets a stream refer to, the one in progress and
# those on their way out. A stream need not say beforehand how many it uses.
_MAX_BUFFERED_FRAMES = MappingProxyType(
    {"h264": 20, "hevc": 20, "vvc": 20, "vp9": 12, "libdav1d": 14, "av1": 14}
)
_DEFAULT_MAX_BUFFERED_FRAMES = 7
# At the highest level of either H.264 or HEVC, the reference frames have this many pixels in all.
_MAX_REFERENCE_PIXELS = 6 * 35_651_584
# Any stream's frames may grow to this size, which is that of 4K at 10 bits.
_ORDINARY_FRAME_BYTES = 40 * _MIB


def frame_bytes(frame: VideoFrame) -> int:
    """Return the size of a decoded frame, with its padding and its motion vectors."""
    padded_pixels = (frame.width + 64) * (frame.height + 64)
    return padded_pixels * (frame.format.padded_bits_per_pixel + 6) // 8


def video_peak(
    *,
    codec: str,
    first_frame: VideoFrame,
    transform: DisplayTransform,
    num_frames: int,
    max_frame_bytes: int,
    max_packet_bytes: int,
) -> int:
    """Return the peak bytes of decoding a clip with FFmpeg."""
    stored_pixels = first_frame.width * first_frame.height
    num_buffered = _MAX_BUFFERED_FRAMES.get(codec, _DEFAULT_MAX_BUFFERED_FRAMES)
    num_buffered = min(num_buffered, num_frames + 2)
    if codec in ("h264", "hevc"):
        max_reference_frames = max(6, _MAX_REFERENCE_PIXELS // stored_pixels)
        num_buffered = min(num_buffered, max_reference_frames + 4)
    decoder_bytes = max_frame_bytes * num_buffered + 4 * max_packet_bytes

    shown_width, shown_height = transform.shown_size()
    pixels = max(shown_width * shown_height, stored_pixels)
    conversion_bytes = _conversion_bytes_per_pixel(first_frame, transform) * pixels
    index_bytes = INDEX_BYTES_PER_FRAME * num_frames
    return decoder_bytes + conversion_bytes + index_bytes + _margin(pixels)


def _conversion_bytes_per_pixel(frame: VideoFrame, transform: DisplayTransform) -> int:
    # There are the converted frame, its upright copy, and the one before, which the caller holds.
    num_bytes = 10
    if has_alpha(frame):
        num_bytes += 12
    if transform.degrees % 90 != 0:
        num_bytes += 12
    if is_hdr(frame):
        num_bytes += 8
    return num_bytes


def check_growth(frame: VideoFrame, peak_bytes: int) -> None:
    """Refuse a frame that is far larger than any that the clip's peak was estimated from."""
    if peak_bytes and frame_bytes(frame) > max(peak_bytes // 3, _ORDINARY_FRAME_BYTES):
        raise MediaError(f"the video's frames grow midway to {frame.width}x{frame.height}")


def webp_peak(width: int, height: int, file_size: int) -> int:
    """Return the peak bytes of an animated WebP: libwebp's canvases, Pillow's copies and ours."""
    return 36 * width * height + _margin(width * height) + 3 * file_size


def _margin(pixels: int) -> int:
    return band_bytes(pixels) + 8 * _MIB

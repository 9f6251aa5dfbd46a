"""The policy on what may be loaded, from where, and how much of it. Any thread may use it."""

import msgspec

from media._errors import MediaError, MediaTooLarge


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """The limits and permissions for loading and decoding. Times are in seconds."""

    max_media_bytes: int = 256 * 2**20
    max_redirects: int = 5
    fetch_timeout: float = 30.0
    max_downloads: int = 64
    max_pixels: int = 178_000_000
    max_video_seconds: float = 2 * 3600.0
    max_audio_seconds: float = 30 * 60.0
    page_timeout: float = 30.0
    allowed_local_media_path: str | None = None
    allowed_media_domains: tuple[str, ...] = ()


DEFAULT_POLICY = Policy()
# Decoders and resizers keep tables for each row and column, which a count of pixels does not bound.
MAX_SIDE = 250_000
MAX_PAGES = 50_000
_MAX_REDUCIBLE_PIXELS = 2**28  # The largest photos from phones have 200 million pixels.


def check_bytes(size: int, what: str, policy: Policy) -> None:
    """Refuse a source of `size` bytes if that is over the limit."""
    if size > policy.max_media_bytes:
        raise MediaTooLarge(
            f"the {what} is larger than the limit of {policy.max_media_bytes:,} bytes "
            "(max_media_bytes)"
        )


def check_pixels(
    width: int, height: int, what: str, policy: Policy, *, reducible: bool = False
) -> None:
    """Refuse an image, a frame or a page of this size if it is over a limit.

    A `reducible` image can be decoded at half its size, so it may exceed `max_pixels` a little,
    unless that limit was lowered to keep large images out.
    """
    if max(width, height) > MAX_SIDE:
        raise MediaError(
            f"the {what} is {width}x{height}, over the limit of {MAX_SIDE:,} pixels on each side"
        )
    num_pixels = width * height
    limit_was_lowered = policy.max_pixels < DEFAULT_POLICY.max_pixels
    if reducible and not limit_was_lowered and num_pixels <= _MAX_REDUCIBLE_PIXELS:
        return
    if num_pixels > policy.max_pixels:
        raise MediaError(
            f"the {what} is {width}x{height}, over the limit of {policy.max_pixels:,} pixels "
            "(max_pixels)"
        )

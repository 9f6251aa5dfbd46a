"""Splits an image into bands of rows, so that no step needs a copy of the whole image.

It runs on a worker thread, and a cancelled job stops between two bands.
"""

from collections.abc import Iterator

from media._pool import check_cancelled

BAND_PIXELS = 2**18  # About this many pixels are converted at once.


def bands(width: int, height: int) -> Iterator[tuple[int, int]]:
    """Yield the top and bottom of each band of an image."""
    rows_per_band = max(1, BAND_PIXELS // width)
    for top in range(0, height, rows_per_band):
        check_cancelled()
        yield top, min(top + rows_per_band, height)

"""Mapping a page's own coordinates to those that a viewer shows, in the PDF worker process."""

import ctypes
import math
from collections.abc import Iterable
from typing import Any

from pypdfium2 import raw

from media._decoders.pdf_layout import Rectangle

Point = tuple[float, float]

_STEPS = 1_000_000  # PDFium gives whole pixels, so it is asked about a very large image.


class Placement:
    """Applies a page's crop box and rotation."""

    def __init__(self, page: Any) -> None:
        corners = []
        for column, row in ((0, 0), (_STEPS, 0), (0, _STEPS)):
            x = ctypes.c_double()
            y = ctypes.c_double()
            raw.FPDF_DeviceToPage(page, 0, 0, _STEPS, _STEPS, 0, column, row, x, y)
            corners.append(complex(x.value, y.value))
        self._top_left = corners[0]
        self._top_edge = corners[1] - corners[0]
        self._left_edge = corners[2] - corners[0]

    def rectangle(self, points: Iterable[Point]) -> Rectangle:
        """Return the rectangle around these points."""
        offsets = [complex(*point) - self._top_left for point in points]
        xs = [(offset / self._top_edge).real for offset in offsets]
        ys = [(offset / self._left_edge).real for offset in offsets]
        return min(xs), min(ys), max(xs), max(ys)

    def degrees(self, direction: complex) -> int:
        """Return how far a direction is turned clockwise from the viewer's left-to-right."""
        turn = self._top_edge / direction
        return round(math.degrees(math.atan2(turn.imag, turn.real))) % 360

"""Rectangles on a page, in pixels from the top left corner of its upright image."""

from collections.abc import Iterable
from typing import NamedTuple


class Box(NamedTuple):
    """A rectangle whose sides are parallel to those of the page."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def x(self) -> float:
        """Return the horizontal centre."""
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        """Return the vertical centre."""
        return (self.top + self.bottom) / 2

    def holds(self, other: "Box") -> bool:
        """Say whether the other box has its centre in this one."""
        return self.left <= other.x <= self.right and self.top <= other.y <= self.bottom

    def grown(self, x: float, y: float) -> "Box":
        """Return the box with a margin of `x` on the left and right, and of `y` above and below."""
        return Box(self.left - x, self.top - y, self.right + x, self.bottom + y)

    def lowered(self, distance: float) -> "Box":
        return Box(self.left, self.top + distance, self.right, self.bottom + distance)

    def x_overlap(self, other: "Box") -> float:
        """Return the width that both boxes span, or minus that of the gap between them."""
        return min(self.right, other.right) - max(self.left, other.left)

    def y_overlap(self, other: "Box") -> float:
        """Return the height that both boxes span, or minus that of the gap between them."""
        return min(self.bottom, other.bottom) - max(self.top, other.top)

    def share_in(self, other: "Box") -> float:
        """Return the share of this box's area that lies in the other."""
        common_area = max(0, self.x_overlap(other)) * max(0, self.y_overlap(other))
        return common_area / max(self.area, 1)

    def pixels(self) -> tuple[slice, slice]:
        """Return the index of this box in an array of rows."""
        left, top, right, bottom = (max(0, round(edge)) for edge in self)
        return slice(top, bottom), slice(left, right)


def around(boxes: Iterable[Box]) -> Box:
    """Return the smallest box that holds all of these. There must be at least one."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))

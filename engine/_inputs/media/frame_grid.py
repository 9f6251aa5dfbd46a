"""Places the frames of a video's range on a fixed grid of times. It runs in a media worker.

The grid's points are the multiples of its step, counted from the start of the video and not of the
range. Ranges that overlap therefore have the same frames there, whose tiles are encoded only once.
"""

import math

import msgspec

import media
from engine._inputs.chat.time_ranges import TimeRange

_ROUNDING = 1e-6  # A quotient within this of a whole number counts as that number.


class FrameGrid(msgspec.Struct, frozen=True):
    """The multiples of `step` seconds that lie in a range, for tiles of `frames_per_tile`."""

    time_range: TimeRange
    step: float
    frames_per_tile: int

    def times(self) -> list[float]:
        """Return the time of each frame, so that tiles too start at fixed points of the grid.

        For example, with a step of 1 s and tiles of two frames, the tiles are (0, 1), (2, 3) and so
        on. The range from 1 to 6 gives 1, 1, 2, 3, 4, 5, where the first frame fills its own tile.
        """
        first = _round_up(self.time_range.start / self.step)
        stop = _round_up(self.time_range.end / self.step)
        if stop <= first:  # The range lies between two points.
            return [self.time_range.start]
        points = [first] * (first % self.frames_per_tile) + list(range(first, stop))
        return [round(point * self.step, 9) for point in points]

    def max_points(self) -> int:
        """Return the most points that a range of this length has, wherever it starts."""
        length = self.time_range.end - self.time_range.start
        return max(1, _round_up(length / self.step))

    def max_frames(self) -> int:
        """Return the most frames that `times` gives a range of this length, wherever it starts."""
        return self.max_points() + self.frames_per_tile - 1

    def thinned(self, max_points: int) -> "FrameGrid":
        """Return the grid with its step doubled until it has at most `max_points` in the range.

        Doubling keeps every other point, so a coarse grid's frames are all on a finer one too.
        """
        grid = self
        while grid.max_points() > max_points:
            grid = FrameGrid(grid.time_range, 2 * grid.step, grid.frames_per_tile)
        return grid


def finest_binary_step(fps: float) -> float:
    """Return the least power of two, in seconds, that is as long as a frame at this rate."""
    return 2.0 ** _round_up(-math.log2(fps))


def clip_range(time_range: TimeRange, header: media.VideoHeader) -> TimeRange:
    """Return the part of the range that the video has, or raise if there is none."""
    if time_range.start >= header.duration:
        raise media.MediaError(
            f"the range starts at {time_range.start:g} s, "
            f"but the video is only {header.duration:g} s long"
        )
    return TimeRange(time_range.start, min(time_range.end, header.duration))


def _round_up(value: float) -> int:
    return math.ceil(value - _ROUNDING)

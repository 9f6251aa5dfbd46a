"""Turns a page upright, and straightens a skewed scan. It runs in a worker thread."""

import math
from collections import Counter

import cv2
import numpy as np

import media
from frontends._commands.convert.boxes import Box
from frontends._commands.convert.witness import ocr
from frontends._commands.convert.witness.ocr import LineOcr, Pixels, Quad

_MIN_SKEW_DEGREES = 0.3  # Less than this is not worth the blur of resampling.
_NUM_TRIAL_LINES = 6


class Turn:
    """Turns an image of one size anticlockwise, onto a canvas that holds all of it."""

    def __init__(self, size: tuple[int, int], degrees: float) -> None:
        self.degrees = degrees
        width, height = size
        cosine = abs(math.cos(math.radians(degrees)))
        sine = abs(math.sin(math.radians(degrees)))
        self._size = (round(width * cosine + height * sine), round(width * sine + height * cosine))
        self._matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
        self._matrix[:, 2] += (np.array(self._size) - size) / 2

    def image(self, image: Pixels) -> Pixels:
        if not self.degrees:
            return image
        paper = np.median(image[::16, ::16], axis=(0, 1)).tolist()
        turned = cv2.warpAffine(
            image, self._matrix, self._size, flags=cv2.INTER_CUBIC, borderValue=paper
        )
        return np.asarray(turned, np.uint8)

    def quad(self, quad: Quad) -> Quad:
        """Return the turned quad, starting at what is now its top left corner."""
        points = self._points(quad)
        directions = np.roll(points, -1, axis=0) - points
        rightwardness = directions[:, 0] / (np.linalg.norm(directions, axis=1) + 1e-6)
        return np.roll(points, -int(rightwardness.argmax()), axis=0)

    def box(self, box: Box) -> Box:
        """Return the turned box. The slight skew of a scan moves it without making it larger."""
        [(x, y)] = self._points(np.array([(box.x, box.y)], np.float32)).tolist()
        is_sideways = round(self.degrees / 90) % 2 == 1
        centre = Box(x, y, x, y)
        if is_sideways:
            return centre.grown(box.height / 2, box.width / 2)
        return centre.grown(box.width / 2, box.height / 2)

    def _points(self, points: Quad) -> Quad:
        return np.asarray(points @ self._matrix[:, :2].T + self._matrix[:, 2], np.float32)


def layer_degrees(words: list[media.PdfWord]) -> int:
    """Return the quarter turn in which most of the characters run."""
    num_characters: Counter[int] = Counter({0: 0})
    for word in words:
        num_characters[90 * round(word.degrees / 90) % 360] += len(word.text)
    [(degrees, _)] = num_characters.most_common(1)
    return degrees


def scan_degrees(line_ocr: LineOcr, image: Pixels, quads: list[Quad]) -> float:
    """Return how far the text of a scan is turned clockwise.

    The long sides of the lines give the angle, but for a half turn. The longest lines are then read
    both ways up, and the more confident reading wins.
    """
    horizontal = []
    vertical = []
    for quad in quads:
        length, height = ocr.side_lengths(quad)
        if length > 3 * height:
            horizontal.append(quad)
        elif height > 3 * length:
            vertical.append(np.roll(quad, -1, axis=0))
    lines = max(horizontal, vertical, key=lambda group: sum(map(_length, group)))
    if not lines:
        return 0.0
    lines.sort(key=_length, reverse=True)
    longer_half = lines[: len(lines) // 2 + 1]
    degrees = float(np.median([_degrees(quad) for quad in longer_half]))
    quarter_turn = 90 * round(degrees / 90)
    if abs(degrees - quarter_turn) < _MIN_SKEW_DEGREES:
        degrees = quarter_turn

    trials = lines[:_NUM_TRIAL_LINES]
    as_found = _confidence(line_ocr, image, trials)
    if as_found > 0.95:
        return round(degrees, 2)
    upside_down = _confidence(line_ocr, image, [np.roll(quad, 2, axis=0) for quad in trials])
    # A script that OCR does not know is unreadable either way up, and is left as it lies.
    if upside_down > max(0.85, as_found):
        return round(degrees + 180, 2)
    return round(degrees if as_found > 0.85 else degrees - quarter_turn, 2)


def _length(quad: Quad) -> float:
    return ocr.side_lengths(quad)[0]


def _degrees(quad: Quad) -> float:
    x, y = quad[1] - quad[0]
    return math.degrees(math.atan2(y, x))


def _confidence(line_ocr: LineOcr, image: Pixels, quads: list[Quad]) -> float:
    return float(np.mean([line.confidence for line in line_ocr.read_lines(image, quads)]))

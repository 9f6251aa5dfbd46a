"""Finds ink, ruled lines and drawn check boxes in a page's pixels. It runs in a worker thread."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np
from cv2.typing import MatLike

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.page import TICKED, UNTICKED
from frontends._commands.convert.witness.ocr import Pixels
from frontends._commands.convert.witness.words import Rules, Word

# Ink differs from the paper around it by more than this, out of 255. Grain is fainter.
_INK_CONTRAST = 32
# Text that a PDF paints is taken to be visible from this contrast on, however pale it is.
_PAINT_CONTRAST = 6
_RULE_CONTRAST = 20
_LETTER_PIXELS = 19  # A square with this side holds one small letter.
_MAX_SPECK_PIXELS = 20  # So many pixels of ink in such a square are only a speck.
_MIN_TICK_SHARE = 0.07  # A ticked box has ink on this share of its inside.


def find_ink(image: Pixels) -> Pixels:
    """Return 1 for each pixel that differs from the paper around it, in any colour."""
    height, width = image.shape[:2]
    small = cv2.resize(image, (-(-width // 8), -(-height // 8)), interpolation=cv2.INTER_AREA)
    paper = cv2.resize(cv2.medianBlur(small, 9), (width, height))
    return (_strongest_channel(cv2.absdiff(image, paper)) > _INK_CONTRAST).view(np.uint8)


def inked_area(ink: Pixels) -> Box | None:
    """Return the box around all ink that is more than a speck, or None if there is none."""
    size = (_LETTER_PIXELS, _LETTER_PIXELS)
    counts = cv2.boxFilter(ink, cv2.CV_16U, size, normalize=False)
    left, top, width, height = cv2.boundingRect((counts > _MAX_SPECK_PIXELS).view(np.uint8))
    return Box(left, top, left + width, top + height) if width else None


def is_painted(image: Pixels, box: Box) -> bool:
    """Say whether anything shows in the box, as it does not for white or covered text."""
    patch = image[box.grown(1, 1).pixels()]
    return bool(patch.size and np.ptp(patch, axis=(0, 1)).max() >= _PAINT_CONTRAST)


def erased(image: Pixels, boxes: Iterable[Box]) -> Pixels:
    """Return a copy in which each box is filled with the colour that surrounds it."""
    result = image.copy()
    for box in boxes:
        patch = result[box.grown(2, 2).pixels()]
        if patch.size:
            border = np.concatenate([patch[0], patch[-1], patch[:, 0], patch[:, -1]])
            patch[:] = np.partition(border, len(border) // 2, axis=0)[len(border) // 2]
    return result


def stretched_contrast(image: Pixels) -> Pixels:
    """Return the image with its darkest ink made black, so that faint print can be read."""
    smooth = cv2.blur(image, (2, 2))
    darkest = int(smooth.min())
    lightest = int(smooth.max())
    if darkest < 128 or lightest - darkest < _PAINT_CONTRAST:
        return image
    levels = np.interp(np.arange(256), [darkest, lightest], [0, 255]).astype(np.uint8)
    return np.asarray(cv2.LUT(image, levels), np.uint8)


def find_rules(image: Pixels, text_height: float, words: Iterable[Word] = ()) -> Rules:
    """Return the straight edges that are too long to be strokes of letters."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    level_edges = _edges(grey, across=(3, 1))
    upright_edges = _edges(grey, across=(1, 3))
    for word in words:
        # The strokes of letters in close lines would add up to rules. OCR's boxes are too wide.
        box = word.box.grown(-0.3 * word.box.height * (word.source == "ocr"), 0)
        if word.source != "field":
            upright_edges[box.pixels()] = 0
        if box.height > 1.6 * text_height:
            level_edges[box.pixels()] = 0
    # Where two rules cross, each has a gap in its edges, which the other fills.
    crossing = _runs(level_edges, (1, round(1.5 * text_height)))
    crossing = cv2.dilate(crossing, np.ones((5, 1), np.uint8))
    vertical = _runs(cv2.max(upright_edges, crossing), (round(1.7 * text_height), 1))
    crossing = cv2.dilate(vertical, np.ones((1, 5), np.uint8))
    horizontal = _runs(cv2.max(level_edges, crossing), (1, round(4 * text_height)))
    return Rules(tuple(_components(horizontal)), tuple(_components(vertical)))


def _edges(grey: MatLike, across: tuple[int, int]) -> MatLike:
    """Return 1 for each pixel at which the image changes within the shape `across`."""
    change = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones(across, np.uint8))
    return (change > _RULE_CONTRAST).view(np.uint8)


def _runs(mask: MatLike, shape: tuple[int, int]) -> MatLike:
    """Return the parts of the mask into which this shape fits."""
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones(shape, np.uint8))


def find_ticks(image: Pixels, words: list[Word], text_height: float) -> list[Word]:
    """Return the check boxes that are drawn beside words: hollow squares the size of a letter.

    A solid square is a bullet, unless the page has hollow ones of its size.
    """
    dark = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) < 190).view(np.uint8)
    ticks = []
    solid = []
    for box in _components(dark):
        is_square = 0.85 < box.width / box.height < 1.18
        if not is_square or not max(10, 0.6 * text_height) <= box.height <= 1.8 * text_height:
            continue
        patch = dark[box.pixels()]
        rim = max(2, round(box.height / 10))
        sides = (
            patch[:rim].max(0),
            patch[-rim:].max(0),
            patch[:, :rim].max(1),
            patch[:, -rim:].max(1),
        )
        corner = rim // 2  # A scanner's blur rounds the corners off.
        if min(side[corner:-corner].mean() for side in sides) < 0.97:
            continue
        inside = patch[rim + 1 : -rim - 1, rim + 1 : -rim - 1].mean()
        if not _stands_beside_words(box, words):
            continue
        if inside < 0.75:
            ticks.append(Word(TICKED if inside > _MIN_TICK_SHARE else UNTICKED, box, "tick"))
        else:
            solid.append(box)
    return ticks + [
        Word(TICKED, box, "tick")
        for box in solid
        if any(abs(box.height - tick.box.height) < 0.15 * box.height for tick in ticks)
    ]


def _stands_beside_words(box: Box, words: list[Word]) -> bool:
    """Say whether a square has a label, and is not itself a letter or a known check box."""
    reach = box.grown(3 * box.height, 0)
    neighbours = [word for word in words if word.box.share_in(reach) > 0]
    for word in neighbours:
        if box.share_in(word.box) <= 0.5:
            continue
        # OCR may join a check box to its label's start. A square further on is an ideograph.
        is_inside_word = box.left > word.box.left + box.width
        if word.source != "ocr" or is_inside_word or (word.text[0].isalnum() and word.is_sure):
            return False
    return bool(neighbours)


def _components(mask: MatLike) -> Iterator[Box]:
    _, _, statistics, _ = cv2.connectedComponentsWithStats(mask)
    for left, top, width, height, _ in statistics[1:].tolist():
        yield Box(left, top, left + width, top + height)


def _strongest_channel(image: MatLike) -> Pixels:
    red, green, blue = cv2.split(image)
    return np.asarray(cv2.max(red, cv2.max(green, blue)), np.uint8)

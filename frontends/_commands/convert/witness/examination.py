"""Makes a page's witness from its text layer and its pixels. It runs in a worker thread.

The sound words of the layer are erased from the image, and OCR reads whatever is left. So a scan, a
garbled font and a label in a figure all take the same path.
"""

import cmath
import math
import re
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

import media
from frontends._commands.convert.boxes import Box, around
from frontends._commands.convert.page import TICKED, UNTICKED
from frontends._commands.convert.tokens import UNSPACED, squash
from frontends._commands.convert.witness import ink, layer, ocr, turning
from frontends._commands.convert.witness.ocr import Line, LineOcr, Pixels, Quad
from frontends._commands.convert.witness.turning import Turn
from frontends._commands.convert.witness.words import (
    SURE_CONFIDENCE,
    UNKNOWN_SYMBOL,
    Rules,
    Witness,
    Word,
)

# A layer with this many sound words gives the page's direction. A stamp on a scan has fewer.
_MIN_LAYER_WORDS = 25
_USUAL_TEXT_HEIGHT = 24.0
_HIDDEN_WORD_CONFIDENCE = 0.8  # Another program's OCR is not sure until the model agrees.
_LEADER = re.compile(r"(?:[.·…] ?){4,}|_{3,}")
_LINK_SCHEME = re.compile(r"(?i)(?:https?|ftp|mailto|tel):")


class Examination(NamedTuple):
    """A page's upright image, how far it was turned anticlockwise, and what is on it."""

    image: Pixels
    degrees: float
    witness: Witness
    is_blank: bool


def examine(line_ocr: LineOcr, image: Pixels, layout: media.PdfLayout) -> Examination:
    """Return the page turned upright, with its witness."""
    size = (image.shape[1], image.shape[0])
    legible = layer.legible_words(layout.words)
    sound = layer.sound_words(line_ocr, image, legible)
    is_scan = len(sound) < _MIN_LAYER_WORDS
    if is_scan:
        image = ink.stretched_contrast(image)
    known_boxes = [layer.in_pixels(word.ink_box, size) for word in sound]
    known_boxes += [layer.in_pixels(field.box, size) for field in layout.fields]
    remainder = ink.erased(image, known_boxes)
    quads = _find_lines(line_ocr, remainder)

    degrees: float = turning.layer_degrees(sound)
    if is_scan and len(quads) > len(sound) / 4:
        degrees = turning.scan_degrees(line_ocr, remainder, quads)
    turn = Turn(size, degrees)
    image = turn.image(image)
    remainder = turn.image(remainder)

    read = _read(line_ocr, remainder, [turn.quad(quad) for quad in quads], is_scan)
    hidden = [word for word in legible if word.is_hidden]
    words = _stored_words(sound, layout, size, turn)
    words += _with_hidden_words(line_ocr, read, _layer_words(hidden, size, turn), remainder)
    unknown = layer.unknown_symbols(layout.words, sound)
    words += _unknown_symbols(_layer_words(unknown, size, turn), words, remainder)
    words = _without_leaders(words)

    heights = [word.box.height for word in words if len(word.text) > 1]
    text_height = max(6, statistics.median(heights or [_USUAL_TEXT_HEIGHT]))
    words = _with_ticks(words, ink.find_ticks(image, words, text_height))
    words = [replace(word, order=order) for order, word in enumerate(words)]
    rules = ink.find_rules(image, text_height, words)

    unread_ink = ink.find_ink(remainder)
    is_blank = not words and ink.inked_area(unread_ink) is None
    explained = [word.box for word in words if word.is_sure]
    for box in (*explained, *rules.horizontal, *rules.vertical):
        unread_ink[box.grown(3, 3).pixels()] = 0
    witness = Witness(words, rules, np.packbits(unread_ink, axis=1))
    return Examination(image, degrees, witness, is_blank)


def layer_only(layout: media.PdfLayout, size: tuple[int, int]) -> Witness:
    """Return the witness of a page that cannot be drawn, whose layer must be taken on trust."""
    legible = layer.legible_words(layout.words)
    turn = Turn(size, turning.layer_degrees(legible))
    words = _without_leaders(_stored_words(legible, layout, size, turn))
    words = [replace(word, order=order) for order, word in enumerate(words)]
    return Witness(words, Rules(), np.zeros((0, 0), np.uint8))


def _find_lines(line_ocr: LineOcr, image: Pixels) -> list[Quad]:
    """Return the lines that OCR finds, looking only at the part of the image that has ink."""
    unread = ink.find_ink(image)
    rules = ink.find_rules(image, _USUAL_TEXT_HEIGHT)
    for rule in (*rules.horizontal, *rules.vertical):
        if min(rule.width, rule.height) < 10:
            unread[rule.grown(2, 2).pixels()] = 0
    area = ink.inked_area(unread)
    if area is None:
        return []
    rows, columns = area.grown(32, 32).pixels()
    corner = np.array([columns.start, rows.start], np.float32)
    return [quad + corner for quad in line_ocr.find_lines(image[rows, columns])]


def _read(line_ocr: LineOcr, image: Pixels, quads: list[Quad], is_scan: bool) -> list[Word]:
    """Return the words of these lines. A line that stands on end is read both ways."""
    words = []
    read_lines = line_ocr.read_lines(image, quads)
    has_ideographs = any(re.search(f"[{UNSPACED}]{{2}}", line.text) for line in read_lines)
    for quad, line in zip(quads, read_lines, strict=True):
        length, height = ocr.side_lengths(quad)
        if height > 2 * length:
            turned = line_ocr.read_lines(image, [np.roll(quad, step, axis=0) for step in (1, -1)])
            best = max(turned, key=lambda reading: reading.confidence)
            if len(best.text) > 1 and best.confidence > min(line.confidence, SURE_CONFIDENCE):
                line = Line([_merged(best.words)], best.confidence)
        if not has_ideographs and re.fullmatch(f"[{UNSPACED}]", squash(line.text)):
            continue  # A frame or a dash looks just like one of the simplest ideographs.
        # Beside a sound layer, OCR mostly meets drawings, in which it sees stray letters.
        if is_scan or len(squash(line.text)) > 1 or (squash(line.text) and line.confidence > 0.98):
            words += line.words
    return words


def _merged(words: list[Word]) -> Word:
    """Return the words of a line that does not run from left to right as one, to keep its order."""
    return replace(
        words[0],
        text=" ".join(word.text for word in words),
        box=around(word.box for word in words),
        confidence=min(word.confidence for word in words),
    )


def _layer_words(stored: Iterable[media.PdfWord], size: tuple[int, int], turn: Turn) -> list[Word]:
    words: list[Word] = []
    oblique = set()
    last_degrees = None
    for item in stored:
        box = turn.box(layer.in_pixels(item.box, size))
        word = Word(item.text, box, "layer", script=item.script, is_joined=item.is_joined)
        is_upright = abs((item.degrees - turn.degrees + 180) % 360 - 180) < 20
        is_alike = not is_upright and item.degrees == last_degrees
        if is_alike and _runs_on(words[-1].box, box, item.degrees - turn.degrees):
            word = _merged([words.pop(), word])
        last_degrees = item.degrees
        words.append(word)
        if 20 < (item.degrees - turn.degrees) % 90 < 70:
            oblique.add(word)
    # The box around a slanted heading is mostly empty, and would touch those of its neighbours.
    return [
        replace(word, box=word.box.grown(-word.box.width / 3, -word.box.height / 3))
        if word in oblique
        else word
        for word in words
    ]


def _runs_on(last: Box, box: Box, degrees: float) -> bool:
    """Say whether a word goes on from the last, in a line that is turned so far clockwise."""
    thickness = min(box.width, box.height)
    offset = complex(box.x - last.x, box.y - last.y) / cmath.rect(1, math.radians(degrees))
    is_near = min(box.x_overlap(last), box.y_overlap(last)) > -thickness
    return is_near and abs(offset.imag) < min(thickness / 2, 0.3 * offset.real)


def _stored_words(
    stored: list[media.PdfWord], layout: media.PdfLayout, size: tuple[int, int], turn: Turn
) -> list[Word]:
    """Return the layer's words with their links, and then the values of the form fields."""
    words = _layer_words(stored, size, turn)
    for link in layout.links:
        if _LINK_SCHEME.match(link.uri):
            box = turn.box(layer.in_pixels(link.box, size))
            words = [
                replace(word, link=link.uri) if box.holds(word.box) else word for word in words
            ]

    text_height = statistics.median([word.box.height for word in words] or [_USUAL_TEXT_HEIGHT])
    for field in layout.fields:
        box = turn.box(layer.in_pixels(field.box, size))
        if isinstance(field.value, bool):
            # The page may print an empty box under the field.
            words = [word for word in words if len(word.text) > 1 or not box.holds(word.box)]
            words.append(Word(TICKED if field.value else UNTICKED, box, "field"))
            continue
        if box.height > 3 * text_height:  # A field of several lines is filled from its top.
            box = box._replace(bottom=box.top + 1.5 * text_height)
        box = box.grown(0, min(0, text_height - box.height) / 2)
        box = box._replace(right=min(box.right, box.left + 0.6 * text_height * len(field.value)))
        words.append(Word(" ".join(field.value.split()), box, "field"))
    return words


def _unknown_symbols(unknown: list[Word], known: list[Word], image: Pixels) -> list[Word]:
    """Return a word for each symbol that only the model could read, such as a "≠" from TeX."""
    return [
        replace(word, text=UNKNOWN_SYMBOL, confidence=0)
        for word in unknown
        if word.box.area
        and ink.is_painted(image, word.box)
        and not any(other.box.holds(word.box) for other in known)
    ]


def _with_hidden_words(
    line_ocr: LineOcr, read: list[Word], hidden: list[Word], image: Pixels
) -> list[Word]:
    """Choose between our OCR and the hidden layer that another program's OCR has left.

    The layer is used for a script that our OCR does not know. Otherwise it only confirms words.
    """
    if not line_ocr.knows_letters_of("".join(word.text for word in hidden)):
        painted = [word for word in hidden if ink.is_painted(image, word.box)]
        elsewhere = [
            word
            for word in read
            if not any(
                other.box.share_in(word.box) or word.box.share_in(other.box) for other in painted
            )
        ]
        return [replace(word, confidence=_HIDDEN_WORD_CONFIDENCE) for word in painted] + elsewhere
    confirmed = []
    for word in read:
        if not word.is_sure and any(
            other.text == word.text and word.box.holds(other.box) for other in hidden
        ):
            word = replace(word, confidence=SURE_CONFIDENCE)
        confirmed.append(word)
    return confirmed


def _without_leaders(words: list[Word]) -> list[Word]:
    """Drop the dots that lead to a page number and the underscores that make a line to write on."""
    is_dot = [not word.text.strip(".·…") for word in words]
    kept = []
    for index, word in enumerate(words):
        if is_dot[index] and sum(is_dot[max(0, index - 3) : index + 4]) >= 4:
            continue
        if word.source == "field" or not _LEADER.search(word.text):
            kept.append(word)
            continue
        kept += _pieces_between_leaders(word)
    return kept


def _pieces_between_leaders(word: Word) -> list[Word]:
    """Split a word at its leaders. Each piece gets the part of the box that it probably takes."""
    blanked = _LEADER.sub(lambda match: " " * len(match[0]), word.text)
    widths = np.cumsum([0, *(0.55 if character in ".·" else 1 for character in word.text)])
    edges = (word.box.left + word.box.width * widths / widths[-1]).tolist()
    return [
        replace(
            word,
            text=match[0],
            box=word.box._replace(left=edges[match.start()], right=edges[match.end()]),
        )
        for match in re.finditer(r"\S+", blanked)
    ]


def _with_ticks(words: list[Word], ticks: list[Word]) -> list[Word]:
    """Add drawn check boxes, in place of whatever OCR took them for."""
    kept = []
    for word in words:
        if word.source == "ocr":
            tick = next((tick for tick in ticks if tick.box.share_in(word.box) > 0.4), None)
            if tick is not None and word.box.width < 2 * tick.box.width:
                continue
            if tick is not None:
                box = word.box._replace(left=max(word.box.left, tick.box.right))
                word = replace(word, text=word.text.lstrip("□☐☑☒✓√区口") or word.text, box=box)
        kept.append(word)
    return kept + ticks

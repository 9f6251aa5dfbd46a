"""Arranges loose words into lines, phrases and paragraphs, and those into a reading order."""

import math
import statistics
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import chain, groupby, pairwise

from frontends._commands.convert.boxes import Box, around
from frontends._commands.convert.witness.words import Rules, Word

Line = list[Word]

# These distances are in heights of the text.
_MAX_WORD_GAP = 0.95
_MAX_LINE_GAP = 0.6
_MIN_PROSE_CHARACTERS = 18
_MIN_PARAGRAPH_PIXELS = 70  # This is the height of about three lines.


def box_around(words: Iterable[Word]) -> Box:
    return around(word.box for word in words)


def text_height(words: Iterable[Word]) -> float:
    return statistics.median(word.box.height for word in words)


def text_of(words: Iterable[Word]) -> str:
    return " ".join(word.text for word in words)


def lines_of(words: Iterable[Word]) -> list[Line]:
    """Return the words in lines from top to bottom, each from left to right."""
    lines: list[Line] = []
    for word in sorted(words, key=lambda word: word.box.y):
        if lines and _are_level(lines[-1][len(lines[-1]) // 2].box, word.box):
            lines[-1].append(word)
        else:
            lines.append([word])
    return [sorted(line, key=lambda word: word.box.left) for line in lines]


def _are_level(first: Box, second: Box) -> bool:
    lower, higher = sorted((first.height, second.height))
    return abs(first.y - second.y) < min(0.5 * higher, lower)


def stored_lines(words: Iterable[Word]) -> list[Line]:
    """Return the words in the order in which the page stores them, split where a line ends."""
    lines: list[Line] = []
    for word in sorted(words, key=lambda word: word.order):
        if lines and _are_level(lines[-1][-1].box, word.box):
            lines[-1].append(word)
        else:
            lines.append([word])
    return [sorted(line, key=lambda word: word.box.left) for line in lines]


def in_spoken_order(line: Line) -> Line:
    """Return a line in the order in which it is read. Arabic and Hebrew run from right to left."""
    directions = [_direction(word.text) for word in line]
    if "R" not in directions:
        return line
    is_right_to_left = directions.count("R") >= directions.count("L")
    foreign = "L" if is_right_to_left else "R"
    pairs = list(zip(line, directions, strict=True))
    if is_right_to_left:
        pairs.reverse()
    ordered: Line = []
    for direction, group in groupby(pairs, lambda pair: pair[1]):
        run = [word for word, _ in group]
        ordered += reversed(run) if direction == foreign else run
    return ordered


def _direction(text: str) -> str:
    """Return "L" or "R" for the direction of a word's letters, or nothing if it has none."""
    classes = {unicodedata.bidirectional(character) for character in text}
    if classes & {"R", "AL"}:
        return "R"
    return "L" if "L" in classes else ""


def phrases_of(line: Line, rules: Rules, max_gap: float = _MAX_WORD_GAP) -> list[Line]:
    """Split a line at each wide gap, and at each vertical rule between two words."""
    y = line[0].box.y
    rule_xs = [rule.x for rule in rules.vertical if rule.top < y < rule.bottom]
    phrases = [[line[0]]]
    for last, word in pairwise(line):
        height = min(last.box.height, word.box.height)
        is_wide = word.box.left - last.box.right > max_gap * height
        start = max(last.box.x, last.box.right - height / 2)
        end = min(word.box.x, word.box.left + height / 2)
        if is_wide or any(start < x < end for x in rule_xs):
            phrases.append([word])
        else:
            phrases[-1].append(word)
    return phrases


def paragraphs_of(words: Iterable[Word], rules: Rules) -> list[list[Line]]:
    """Return the words as paragraphs in reading order. A paragraph is a stack of close phrases."""
    paragraphs: list[list[Line]] = []
    last_boxes: dict[int, Box] = {}  # These end the paragraphs that a later line could continue.
    for line in lines_of(words):
        phrases = phrases_of(line, rules, max_gap=1.3)
        for phrase in phrases:
            box = box_around(phrase)
            above = [index for index, last in last_boxes.items() if _continues(last, box)]
            if len(above) == 1:
                [index] = above
                paragraphs[index].append(phrase)
            else:
                index = len(paragraphs)
                paragraphs.append([phrase])
            last_boxes[index] = box
            if len(phrases) > 1 and len(text_of(phrase)) < _MIN_PROSE_CHARACTERS:
                del last_boxes[index]  # A label or an amount belongs to its row.
        top = line[0].box.top
        last_boxes = {
            index: box for index, box in last_boxes.items() if box.bottom + box.height > top
        }
    boxes = [around(map(box_around, paragraph)) for paragraph in paragraphs]
    return [paragraphs[index] for index in reading_order(boxes)]


def _continues(last: Box, box: Box) -> bool:
    lower, higher = sorted((last.height, box.height))
    is_close = last.y < box.top and box.top - last.bottom < _MAX_LINE_GAP * lower
    # A line that is much shorter than the next one has ended its paragraph.
    is_full = last.width > 0.7 * box.width
    return is_close and is_full and higher < 1.3 * lower and last.x_overlap(box) > 0


def reading_order(boxes: Sequence[Box]) -> list[int]:
    """Return the boxes' indices in reading order, by cutting at their gaps again and again."""
    # The boxes of lines that OCR has found overlap a little.
    boxes = [box.grown(0, -min(6, box.height / 4)) for box in boxes]
    ordered = []
    pending = [list(range(len(boxes)))]
    while pending:
        group = pending.pop()
        columns = _columns(group, boxes)
        rows = _parts(group, [(boxes[index].top, boxes[index].bottom) for index in group])
        if len(columns) > 1 and (len(rows) == 1 or _are_text_columns(columns, boxes)):
            pending += reversed(columns)
        elif len(rows) > 1:
            sections = _sections(rows, boxes)
            pending += reversed(sections if len(sections) > 1 else rows)
        else:
            ordered += sorted(group, key=lambda index: boxes[index].top)
    return ordered


def _columns(group: list[int], boxes: Sequence[Box]) -> list[list[int]]:
    return _parts(group, [(boxes[index].left, boxes[index].right) for index in group])


def _are_text_columns(columns: list[list[int]], boxes: Sequence[Box]) -> bool:
    """Say whether two columns have paragraphs. Short items side by side are read in rows."""
    tallest = [max(boxes[index].height for index in column) for column in columns]
    return sum(height > _MIN_PARAGRAPH_PIXELS for height in tallest) > 1


def _sections(rows: list[list[int]], boxes: Sequence[Box]) -> list[list[int]]:
    """Merge each run of rows through which one gutter passes, if it has columns of text."""
    runs = [[rows[0]]]
    for row in rows[1:]:
        if len(_columns([*chain(*runs[-1]), *row], boxes)) > 1:
            runs[-1].append(row)
        elif len(runs[-1]) > 1 and _is_heading_of(runs[-1][-1], row, runs[-1][-2], boxes):
            runs += [[runs[-1].pop()], [row]]
        else:
            runs.append([row])
    sections = []
    for run in runs:
        merged = list(chain(*run))
        sections += [merged] if _are_text_columns(_columns(merged, boxes), boxes) else run
    return sections


def _is_heading_of(
    row: list[int], below: list[int], above: list[int], boxes: Sequence[Box]
) -> bool:
    """Say whether a row is one short block that is nearer to the row below than to that above."""
    box, lower, upper = (around(boxes[index] for index in part) for part in (row, below, above))
    is_short = len(row) == 1 and box.height < _MIN_PARAGRAPH_PIXELS
    return is_short and box.y_overlap(lower) > box.y_overlap(upper)


def _parts(group: list[int], extents: list[tuple[float, float]]) -> list[list[int]]:
    """Split the indices at each gap between their extents along one axis."""
    parts: list[list[int]] = []
    reach = -math.inf
    for (start, end), index in sorted(zip(extents, group, strict=True)):
        if start > reach:
            parts.append([])
        parts[-1].append(index)
        reach = max(reach, end)
    return parts

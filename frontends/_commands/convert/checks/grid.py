"""Builds tables from the positions of words and from ruled lines, without the model."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.checks import lines
from frontends._commands.convert.checks.lines import Line
from frontends._commands.convert.page import Cell
from frontends._commands.convert.witness.words import Rules, Word

_MAX_CELL_GAP = 0.7  # Words of one cell are at most so many heights of the text apart.
MIN_COLUMN_GAP = 1.5  # A gap of so many heights is between two cells, wherever it is.
_NUMBER = re.compile(r"[\W_]*\d[\W\d_]*")
_CURRENCY = re.compile(r"[$€£¥]")


class Grid(NamedTuple):
    """A table's cells that are not empty, each with its words. Their text is yet to be filled."""

    words_by_cell: dict[Cell, list[Word]]
    is_ruled: bool

    @property
    def num_rows(self) -> int:
        return max(cell.row for cell in self.words_by_cell) + 1

    @property
    def num_columns(self) -> int:
        return max(cell.column for cell in self.words_by_cell) + 1


class _Phrase(NamedTuple):
    """Words that lie side by side in one cell."""

    words: Line
    box: Box
    line: int


def column_rules(words: Sequence[Word], rules: Rules) -> list[float]:
    """Return the positions of the vertical rules that run between a table's columns."""
    area = lines.box_around(words)
    height = lines.text_height(words)
    inside = [
        rule
        for rule in rules.vertical
        if area.left < rule.x < area.right and rule.y_overlap(area) > 0
    ]
    clusters: list[list[Box]] = []
    for rule in sorted(inside, key=lambda rule: rule.x):
        if clusters and rule.x - clusters[-1][0].x < height / 2:
            clusters[-1].append(rule)
        else:
            clusters.append([rule])
    return [
        max(cluster, key=lambda rule: rule.height).x
        for cluster in clusters
        if sum(rule.y_overlap(area) for rule in cluster) > 0.3 * area.height
    ]


def build_grid(words: Sequence[Word], rules: Rules) -> Grid:
    """Return the table that the positions of these words make."""
    all_lines = lines.lines_of(words)
    phrases = [
        _Phrase(phrase, lines.box_around(phrase), index)
        for index, line in enumerate(all_lines)
        for phrase in cell_phrases(line, rules)
    ]
    phrases = _split_at_columns(phrases)
    rule_xs = column_rules(words, rules)
    separators = _separators(phrases, rule_xs)

    margin = lines.text_height(words) / 2
    phrases_by_line: list[dict[tuple[int, int], Line]] = [defaultdict(list) for _ in all_lines]
    for phrase in phrases:
        first = bisect.bisect(separators, min(phrase.box.x, phrase.box.left + margin))
        last = bisect.bisect(separators, max(phrase.box.x, phrase.box.right - margin))
        phrases_by_line[phrase.line][first, last] += phrase.words
    used_columns = sorted({first for line in phrases_by_line for first, _ in line})

    words_by_cell = {}
    for row, line_indices in enumerate(_rows(all_lines, phrases_by_line, rules)):
        words_by_column: dict[int, Line] = defaultdict(list)
        ends: dict[int, int] = defaultdict(int)
        for index in line_indices:
            for (first, last), phrase_words in phrases_by_line[index].items():
                column = used_columns.index(first)
                words_by_column[column] += phrase_words
                ends[column] = max(ends[column], bisect.bisect(used_columns, last))
        for column, next_column in pairwise([*sorted(words_by_column), len(used_columns)]):
            num_columns = min(ends[column], next_column) - column
            cell = Cell(row, column, num_columns=num_columns, is_header=row == 0)
            words_by_cell[cell] = words_by_column[column]
    return Grid(words_by_cell, is_ruled=bool(rule_xs))


def cell_phrases(line: Line, rules: Rules, max_gap: float = _MAX_CELL_GAP) -> list[Line]:
    """Return a line's phrases. A currency sign belongs to the amount on its right."""
    phrases: list[Line] = []
    for phrase in lines.phrases_of(line, rules, max_gap):
        if phrases and _CURRENCY.fullmatch(phrases[-1][-1].text):
            phrase = [phrases[-1].pop(), *phrase]
            if not phrases[-1]:
                phrases.pop()
        phrases.append(phrase)
    return phrases


def _split_at_columns(phrases: list[_Phrase]) -> list[_Phrase]:
    """Split a row's phrase where a full cell touches the next, whose column starts just there."""
    num_starts = Counter(round(phrase.box.left / 2) for phrase in phrases)
    num_phrases = Counter(phrase.line for phrase in phrases)
    result = []
    for phrase in phrases:
        cuts = [
            index
            for index, word in enumerate(phrase.words[1:], 1)
            if num_phrases[phrase.line] >= 3
            and num_starts[round(word.box.left / 2)] >= max(3, len(num_phrases) / 3)
        ]
        for start, end in pairwise([0, *cuts, len(phrase.words)]):
            words = phrase.words[start:end]
            result.append(_Phrase(words, lines.box_around(words), phrase.line))
    return result


def has_merged_columns(words_by_cell: dict[Cell, list[Word]], rules: Rules) -> bool:
    """Say whether most cells of one column have a wide gap in the same place."""
    gaps_by_column: dict[int, list[tuple[float, float]]] = defaultdict(list)
    num_cells: Counter[int] = Counter()
    for cell, words in words_by_cell.items():
        if not words or cell.num_columns > 1:
            continue
        num_cells[cell.column] += 1
        boxes = [
            lines.box_around(phrase)
            for line in lines.lines_of(words)
            for phrase in cell_phrases(line, rules, MIN_COLUMN_GAP)
        ]
        boxes.sort()
        for right, box in zip(
            accumulate((box.right for box in boxes), max), boxes[1:], strict=False
        ):
            if box.left - right > box.height:
                gaps_by_column[cell.column].append((right, box.left))
    return any(
        sum(start <= x <= end for start, end in gaps) >= max(3, 0.6 * num_cells[column])
        for column, gaps in gaps_by_column.items()
        for _, x in gaps
    )


def is_number(words: Line) -> bool:
    return bool(_NUMBER.fullmatch(lines.text_of(words)))


def _separators(phrases: list[_Phrase], rule_xs: list[float]) -> list[float]:
    """Return the positions between columns: the rules, and the gaps that phrases line up beside."""
    # Narrow phrases go first, so one that overlaps two columns is known to span them.
    columns: list[tuple[float, float, set[int]]] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.box.width):
        box = phrase.box
        overlapped = [
            column for column in columns if column[0] < box.right and box.left < column[1]
        ]
        if not overlapped:
            columns.append((box.left, box.right, {phrase.line}))
        elif len(overlapped) == 1 or not _have_common_line(overlapped):
            columns = [column for column in columns if column not in overlapped]
            lefts, rights, line_sets = zip(*overlapped, strict=True)
            columns.append(
                (min(box.left, *lefts), max(box.right, *rights), {phrase.line}.union(*line_sets))
            )
    columns.sort(key=lambda column: column[0])

    # Two columns are one unless some lines have a phrase in both. Rules leave less to guess.
    min_common_lines = 3 if rule_xs else 1
    separators = list(rule_xs)
    _, right, line_set = columns[0]
    for next_left, next_right, next_line_set in columns[1:]:
        if any(right - 8 < x < next_left + 8 for x in rule_xs):
            line_set = set()
        elif len(line_set & next_line_set) >= min_common_lines:
            separators.append((right + next_left) / 2)
            line_set = set()
        line_set = line_set | next_line_set
        right = next_right
    return sorted(separators)


def _have_common_line(columns: Iterable[tuple[float, float, set[int]]]) -> bool:
    line_sets = [line_set for _, _, line_set in columns]
    return sum(map(len, line_sets)) > len(set().union(*line_sets))


def _rows(
    all_lines: list[Line], phrases_by_line: list[dict[tuple[int, int], Line]], rules: Rules
) -> list[list[int]]:
    """Return the indices of each row's lines. A line may only continue the cells above it."""
    area = lines.box_around(word for line in all_lines for word in line)
    boxes = [lines.box_around(line) for line in all_lines]
    follows_rule = [
        sum(max(0, rule.x_overlap(area)) for rule in rules.horizontal if above.y < rule.y < box.y)
        > 0.4 * area.width
        for above, box in pairwise(boxes)
    ]
    rules_divide_rows = sum(follows_rule) >= max(3, len(all_lines) / 6)
    usual_height = lines.text_height(word for line in all_lines for word in line)
    most_cells = max(map(len, phrases_by_line))
    # Some tables have a rule only after each group of rows, which then has numbers in a stack.
    bands = [0, *accumulate(follows_rule)]
    numbers = list(map(_numeric_columns, phrases_by_line))
    grouping_bands = {
        bands[index]
        for index in range(1, len(all_lines))
        if bands[index] == bands[index - 1] and len(numbers[index] & numbers[index - 1]) > 1
    }

    rows = [[0]]
    numeric_columns = numbers[0]
    for index in range(1, len(all_lines)):
        cells = phrases_by_line[index]
        numeric = numbers[index]
        gap = boxes[index].top - boxes[index - 1].bottom
        height = boxes[index].height
        has_first_cell = any(first == 0 for first, _ in cells)
        is_sparse = len(cells) <= most_cells / 2
        num_stacked_numbers = len(numeric & numeric_columns)
        is_ruled_row = rules_divide_rows and bands[index] not in grouping_bands
        is_under_heading = len(rows) == 1 and _is_under_group_heading(
            all_lines[0], all_lines[index], rules
        )
        is_new = follows_rule[index - 1] or num_stacked_numbers > (1 if is_ruled_row else 0)
        if is_new or is_under_heading:
            continues = False
        elif bands[index] == 0 and any(follows_rule[:3]) and not numeric:
            continues = True  # This is a header of several lines, above the first rule.
        elif is_ruled_row:
            continues = not num_stacked_numbers or is_sparse
        else:
            is_small_print = all_lines[index][0].box.height < 0.87 * usual_height
            starts_in_lower_case = all_lines[index][0].text[0].islower()
            is_addition = is_small_print or (
                is_sparse and (starts_in_lower_case or not has_first_cell)
            )
            continues = gap < -0.2 * height or (gap < 0.5 * height and is_addition)
        if continues:
            rows[-1].append(index)
            numeric_columns |= numeric
        else:
            rows.append([index])
            numeric_columns = numeric
    return rows


def _is_under_group_heading(first_line: Line, line: Line, rules: Rules) -> bool:
    """Say whether rules show that the first line's headings stand over several of this line's."""
    top = lines.box_around(first_line)
    box = lines.box_around(line)
    is_underlined = any(
        top.y < rule.y < box.y and sum(rule.x_overlap(word.box) > 0 for word in line) > 2
        for rule in rules.horizontal
    )
    num_new_rules = sum(
        top.y < rule.top < box.y < rule.bottom and box.left < rule.x < box.right
        for rule in rules.vertical
    )
    return is_underlined or num_new_rules > 1


def _numeric_columns(cells: dict[tuple[int, int], Line]) -> set[int]:
    return {first for (first, _), words in cells.items() if is_number(words)}

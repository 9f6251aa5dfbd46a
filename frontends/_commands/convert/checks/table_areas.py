"""Finds tables among loose words, and divides an area into its tables and the text between."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.checks import grid, lines
from frontends._commands.convert.checks.lines import Line
from frontends._commands.convert.witness.words import Rules, Word

_MIN_PROSE_CHARACTERS = 60


class Area(NamedTuple):
    """The words of one table, or of the text above or below it."""

    words: list[Word]
    is_table: bool


def find_tables(words: Sequence[Word], rules: Rules, min_fill: float) -> list[list[Word]]:
    """Return the groups of loose words that form tables: three lines or more of short phrases.

    At least the share `min_fill` of a table's cells must have text.
    """
    runs: list[list[Line]] = [[]]
    pending: list[Line] = []  # These lines are in a table only if another of its rows follows.
    for line in lines.lines_of(words):
        last_lines = pending or runs[-1]
        gap = line[0].box.top - last_lines[-1][0].box.bottom if last_lines else 0
        if len(pending) > 3 or gap > 3 * line[0].box.height:
            runs.append([])
            pending = []
        num_phrases = len(lines.phrases_of(line, rules))
        if num_phrases >= 3 and len(line) <= 4 * num_phrases:
            runs[-1] += [*pending, line]
            pending = []
        elif runs[-1]:
            pending.append(line)

    tables = []
    for run in runs:
        if len(run) >= 3:
            run_words = [word for line in run for word in line]
            built = grid.build_grid(run_words, rules)
            fill = len(built.words_by_cell) / (built.num_rows * built.num_columns)
            if min(built.num_rows, built.num_columns) >= 3 and fill >= min_fill:
                tables.append(run_words)
    return tables


def split_area(words: Sequence[Word], rules: Rules) -> list[Area]:
    """Return the area's tables from top to bottom, and the titles and notes around them."""
    all_lines = lines.lines_of(words)
    areas = []
    pairs = zip(all_lines, _are_prose(all_lines, rules), strict=True)
    for is_prose, group in groupby(pairs, lambda pair: pair[1]):
        group_words = [word for line, _ in group for word in line]
        if is_prose:
            areas.append(Area(group_words, is_table=False))
        else:
            areas += [Area(table, is_table=True) for table in _stacked_tables(group_words, rules)]
    return areas


def _are_prose(all_lines: list[Line], rules: Rules) -> list[bool]:
    """Say of each line whether it is a title in large print, or a sentence across the columns."""
    phrases_by_line = [lines.phrases_of(line, rules) for line in all_lines]
    rows = [list(map(lines.box_around, phrases)) for phrases in phrases_by_line if len(phrases) > 1]
    height = lines.text_height(word for line in all_lines for word in line)
    verdicts: list[bool] = []
    for line, phrases in zip(all_lines, phrases_by_line, strict=True):
        box = lines.box_around(line)
        is_long = len(lines.text_of(line)) >= _MIN_PROSE_CHARACTERS
        spans_columns = (
            is_long
            and sum(box.x_overlap(row[0]) > 0 and box.x_overlap(row[1]) > 0 for row in rows)
            > len(rows) / 2
        )
        is_title = all(verdicts) and lines.text_height(line) > 1.3 * height
        last = lines.box_around(all_lines[len(verdicts) - 1])
        ends_sentence = any(verdicts[-1:]) and box.top - last.bottom < height / 2
        verdicts.append(len(phrases) == 1 and (spans_columns or is_title or ends_sentence))
    return verdicts


def _stacked_tables(words: Sequence[Word], rules: Rules) -> list[list[Word]]:
    """Split an area's words where the vertical rules of one table end and another's begin."""
    area = lines.box_around(words)
    vertical = [rule for rule in rules.vertical if area.left < rule.x < area.right]
    all_lines = lines.lines_of(words)

    def rules_at(line: Line) -> set[Box]:
        return {rule for rule in vertical if rule.top < line[0].box.y < rule.bottom}

    tables = [list(all_lines[0])]
    for above, line in pairwise(all_lines):
        ending = rules_at(above)
        starting = rules_at(line)
        kept_xs = [rule for rule in ending if any(abs(rule.x - other.x) < 8 for other in starting)]
        is_new = min(len(ending), len(starting)) > 1 and not ending & starting
        is_apart = line[0].box.top - above[0].box.bottom > line[0].box.height
        if is_new and is_apart and len(kept_xs) < 0.7 * min(len(ending), len(starting)):
            tables.append([])
        tables[-1] += line
    return tables

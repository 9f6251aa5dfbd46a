"""Builds a table all of whose cells have borders, with its merged cells, from those borders."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise, product

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.checks import grid, lines
from frontends._commands.convert.page import Cell
from frontends._commands.convert.witness.words import Rules, Word

_Place = tuple[int, int]  # This is a row and a column, among the slots that all rules would make.


def build_ruled_grid(words: Sequence[Word], rules: Rules) -> grid.Grid | None:
    """Return the table, or None if its rules do not enclose each cell."""
    area = lines.box_around(words)
    height = lines.text_height(words)
    vertical = [rule for rule in rules.vertical if rule.y_overlap(area) > 0]
    horizontal = [rule for rule in rules.horizontal if rule.x_overlap(area) > 0]
    xs = _edges((rule.x for rule in vertical), area.left, area.right, height / 2)
    ys = _edges((rule.y for rule in horizontal), area.top, area.bottom, height / 2)
    if min(len(xs), len(ys)) < 3 or len(xs) * len(ys) > 50 * len(words):
        return None

    corners = _corners(_walls(vertical, xs, ys), _walls(map(_mirrored, horizontal), ys, xs), xs, ys)
    if corners is None:
        return None
    words_by_corner = defaultdict(list)
    for word in words:
        row = bisect.bisect(ys[1:-1], word.box.y)
        column = bisect.bisect(xs[1:-1], word.box.x)
        words_by_corner[corners[row, column]].append(word)

    rows = sorted({row for row, _ in words_by_corner})
    columns = sorted({column for _, column in words_by_corner})
    last_places = {corner: place for place, corner in corners.items()}
    words_by_cell = {}
    for (top, left), cell_words in sorted(words_by_corner.items(), key=lambda item: item[0]):
        bottom, right = last_places[top, left]
        row = rows.index(top)
        column = columns.index(left)
        num_rows = bisect.bisect(rows, bottom) - row
        num_columns = bisect.bisect(columns, right) - column
        words_by_cell[Cell(row, column, (), num_rows, num_columns, row == 0)] = cell_words
    if min(len(rows), len(columns)) < 2 or _lacks_rules(words_by_cell, rules):
        return None
    return grid.Grid(words_by_cell, is_ruled=True)


def _edges(positions: Iterable[float], start: float, end: float, min_gap: float) -> list[float]:
    """Return the area's two edges along one axis, and those of the positions that lie between."""
    edges = [start]
    for position in sorted(positions):
        if edges[-1] + min_gap < position < end - min_gap:
            edges.append(position)
    return [*edges, end]


def _mirrored(box: Box) -> Box:
    return Box(box.top, box.left, box.bottom, box.right)


def _walls(vertical: Iterable[Box], xs: list[float], ys: list[float]) -> set[_Place]:
    """Return the slots that have a rule on their left."""
    middles = [(top + bottom) / 2 for top, bottom in pairwise(ys)]
    walls = set()
    for rule in vertical:
        column = min(range(len(xs)), key=lambda index: abs(xs[index] - rule.x))
        rows = range(bisect.bisect(middles, rule.top), bisect.bisect(middles, rule.bottom))
        walls |= {(row, column) for row in rows}
    return walls


def _corners(
    left_walls: set[_Place], mirrored_top_walls: set[_Place], xs: list[float], ys: list[float]
) -> dict[_Place, _Place] | None:
    """Return the top left slot of each slot's cell, or None if some cell is no rectangle."""
    corners: dict[_Place, _Place] = {}
    for row, column in product(range(len(ys) - 1), range(len(xs) - 1)):
        joined = set()
        if column > 0 and (row, column) not in left_walls:
            joined.add(corners[row, column - 1])
        if row > 0 and (column, row) not in mirrored_top_walls:
            joined.add(corners[row - 1, column])
        if len(joined) > 1:
            return None
        corners[row, column] = joined.pop() if joined else (row, column)
    return corners


def _lacks_rules(words_by_cell: dict[Cell, list[Word]], rules: Rules) -> bool:
    """Say whether what the rules enclose is several rows or columns, and not one cell."""
    num_lines = len(lines.lines_of(word for words in words_by_cell.values() for word in words))
    for words in words_by_cell.values():
        cell_lines = lines.lines_of(words)
        num_numbers = sum(
            grid.is_number(phrase)
            for line in cell_lines
            for phrase in grid.cell_phrases(line, rules, grid.MIN_COLUMN_GAP)
        )
        if num_numbers > 1 or len(cell_lines) > max(3, 0.6 * num_lines):
            return True
    return grid.has_merged_columns(words_by_cell, rules)

"""Checks the model's table cell by cell, and builds it from the page's geometry if it is wrong.

The model gives no box for a cell. So the witness's lines are divided among the model's rows, from
top to bottom, such that as many words as possible fall into a row that has them. The words are then
divided among the columns likewise, from left to right. If the model has lost, shifted or merged a
cell, some cell ends up with words that are not its own.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from frontends._commands.convert.checks import grid, lines
from frontends._commands.convert.checks.ruled_grid import build_ruled_grid
from frontends._commands.convert.checks.table_areas import split_area
from frontends._commands.convert.checks.text import best_lines, check_text, plain_paragraphs
from frontends._commands.convert.page import Block, Cell, plain_text
from frontends._commands.convert.tokens import squash, tokens, without_commands
from frontends._commands.convert.witness.words import Rules, Word

_MAX_MISREAD_SHARE = 0.15  # So many cells may be in their place but have other characters.
_MAX_STRADDLING_SHARE = 0.2
_TYPED_RULE = re.compile(r"[-=]{5,}")


class CheckedTables(NamedTuple):
    """The tables in one of the model's boxes, with any text between them."""

    blocks: list[Block]
    doubts: list[str]
    is_rebuilt: bool
    has_clear_columns: bool


def check_table(block: Block, words: Sequence[Word], rules: Rules) -> CheckedTables:
    """Return the table with the witness's words in its cells. There must be some words."""
    words = [word for word in words if not _TYPED_RULE.fullmatch(word.text)] or words
    words_by_cell = _match_cells(block.cells, words, rules)
    if words_by_cell is not None:
        table, doubts = _filled(words_by_cell)
        return CheckedTables([table], doubts, is_rebuilt=False, has_clear_columns=True)

    tables = []
    all_doubts = []
    has_clear_columns = True
    for area in split_area(words, rules):
        built = None
        if area.is_table:
            built = build_ruled_grid(area.words, rules) or grid.build_grid(area.words, rules)
        if built is None or built.num_columns == 1:
            paragraphs, doubts = plain_paragraphs(area.words, rules)
            tables += paragraphs
        else:
            table, doubts = _filled(built.words_by_cell)
            tables.append(table)
            has_clear_columns = has_clear_columns and _has_clear_columns(built, rules)
        all_doubts += doubts
    return CheckedTables(tables, all_doubts, is_rebuilt=True, has_clear_columns=has_clear_columns)


def _has_clear_columns(built: grid.Grid, rules: Rules) -> bool:
    cells = built.words_by_cell
    num_straddling = sum(cell.num_columns > 1 for cell in cells)
    if not built.is_ruled and num_straddling > max(3, _MAX_STRADDLING_SHARE * len(cells)):
        return False
    if any(_is_torn(words, rules) for cell, words in cells.items() if cell.num_columns == 1):
        return False
    return not grid.has_merged_columns(cells, rules)


def _is_torn(words: list[Word], rules: Rules) -> bool:
    """Say whether a cell has several lines, with phrases that stand clear of one another."""
    cell_lines = lines.lines_of(words)
    phrases = [phrase for line in cell_lines for phrase in grid.cell_phrases(line, rules)]
    boxes = [lines.box_around(phrase) for phrase in phrases]
    gap = max(box.left for box in boxes) - min(box.right for box in boxes)
    return len(cell_lines) > 1 and gap > grid.MIN_COLUMN_GAP * lines.text_height(words)


def _filled(words_by_cell: dict[Cell, list[Word]]) -> tuple[Block, list[str]]:
    cells = []
    doubts = []
    for cell, words in words_by_cell.items():
        checked = check_text(cell.spans, best_lines(words, plain_text(cell.spans)))
        cells.append(replace(cell, spans=checked.spans))
        doubts += checked.doubts
    box = lines.box_around(word for words in words_by_cell.values() for word in words)
    return Block("table", box=box, cells=tuple(cells)), doubts


def _match_cells(
    all_cells: Sequence[Cell], words: Sequence[Word], rules: Rules
) -> dict[Cell, list[Word]] | None:
    """Return the words of each of the model's cells, or None if its table is not the page's."""
    cells = _without_empty_lines(all_cells)
    if not cells:
        return None
    num_rows = max(cell.row for cell in cells) + 1
    num_columns = max(cell.column for cell in cells) + 1
    cell_at = {
        (row, column): cell
        for cell in cells
        for row in range(cell.row, cell.row + cell.num_rows)
        for column in range(cell.column, cell.column + cell.num_columns)
    }
    places_by_token = defaultdict(list)
    for place, cell in cell_at.items():
        for token in set(tokens(plain_text(cell.spans))):
            places_by_token[token].append(place)

    all_lines = lines.lines_of(words)
    if len(all_lines) < num_rows or len(words) < num_columns:
        return None
    row_of = _rows(all_lines, places_by_token, num_rows, rules)
    column_of = _columns(words, row_of, places_by_token, num_columns)

    words_by_cell: dict[Cell, list[Word]] = {cell: [] for cell in cells}
    for line in all_lines:
        for phrase in lines.phrases_of(line, rules, max_gap=0.5):
            # A heading may be wider than its column, but it is in one cell.
            phrase_text = squash(lines.text_of(phrase))
            places = [(row_of[word], column_of[word]) for word in phrase]
            whole = [
                cell_at[place]
                for place in places
                if place in cell_at and phrase_text in _squashed(cell_at[place])
            ]
            for word, place in zip(phrase, places, strict=True):
                cell = whole[0] if whole and phrase_text else cell_at.get(place, Cell(*place))
                words_by_cell.setdefault(cell, []).append(word)
    if _disagrees(words_by_cell, rules) or _has_shifted_cells(words_by_cell):
        return None
    if grid.has_merged_columns(words_by_cell, rules):
        return None
    return dict(sorted(words_by_cell.items(), key=lambda item: (item[0].row, item[0].column)))


def _squashed(cell: Cell) -> str:
    return squash(without_commands(plain_text(cell.spans)))


def _without_empty_lines(cells: Sequence[Cell]) -> list[Cell]:
    """Return the cells that have text, without the rows and columns in which none starts."""
    filled = [cell for cell in cells if plain_text(cell.spans).strip()]
    rows = np.unique([cell.row for cell in filled])
    columns = np.unique([cell.column for cell in filled])
    compact = []
    for cell in filled:
        row, row_end = np.searchsorted(rows, [cell.row, cell.row + cell.num_rows]).tolist()
        column, column_end = np.searchsorted(
            columns, [cell.column, cell.column + cell.num_columns]
        ).tolist()
        compact.append(
            replace(
                cell,
                row=row,
                column=column,
                num_rows=row_end - row,
                num_columns=column_end - column,
            )
        )
    return compact


def _rows(
    all_lines: list[lines.Line],
    places_by_token: dict[str, list[tuple[int, int]]],
    num_rows: int,
    rules: Rules,
) -> dict[Word, int]:
    scores = np.zeros((len(all_lines), num_rows))
    for index, line in enumerate(all_lines):
        for token in tokens(lines.text_of(line)):
            scores[index, list({row for row, _ in places_by_token[token]})] += 1
    boxes = [lines.box_around(line) for line in all_lines]
    bonuses = [0.0]
    for above, box in pairwise(boxes):
        is_ruled = any(
            above.y < rule.y < box.y and rule.x_overlap(box) > 0 for rule in rules.horizontal
        )
        bonuses.append(0.5 if is_ruled else 0.1 * (box.top - above.bottom) / box.height)
    rows = _divide(scores, bonuses)
    return {word: row for line, row in zip(all_lines, rows, strict=True) for word in line}


def _columns(
    words: Sequence[Word],
    row_of: dict[Word, int],
    places_by_token: dict[str, list[tuple[int, int]]],
    num_columns: int,
) -> dict[Word, int]:
    ordered = sorted(words, key=lambda word: word.box.x)
    scores = np.zeros((len(ordered), num_columns))
    for index, word in enumerate(ordered):
        for token in tokens(word.text):
            scores[
                index, [column for row, column in places_by_token[token] if row == row_of[word]]
            ] += 1
    bonuses = [0.0, *((word.box.x - last.box.x) / 1000 for last, word in pairwise(ordered))]
    return dict(zip(ordered, _divide(scores, bonuses), strict=True))


def _divide(scores: NDArray[np.float64], bonuses: Sequence[float]) -> list[int]:
    """Divide items into consecutive groups, none of them empty, with the highest total score.

    `scores[i, g]` counts if item i is in group g, and `bonuses[i]` if item i starts a group.
    """
    num_items, num_groups = scores.shape
    totals = np.full(num_groups, -np.inf)
    totals[0] = scores[0, 0]
    starts_group = np.zeros((num_items, num_groups), bool)
    for item in range(1, num_items):
        by_starting = np.append(-np.inf, totals[:-1] + bonuses[item])
        starts_group[item] = by_starting > totals
        totals = np.maximum(by_starting, totals) + scores[item]
    groups = []
    group = num_groups - 1
    for item in reversed(range(num_items)):
        groups.append(group)
        if starts_group[item, group]:
            group -= 1
    return groups[::-1]


def _disagrees(words_by_cell: dict[Cell, list[Word]], rules: Rules) -> bool:
    """Say whether a cell has other text than the model's, by more than misread characters."""
    num_misread = 0
    for cell, words in words_by_cell.items():
        ours = _squashed(cell)
        cell_lines = best_lines(words, plain_text(cell.spans))
        theirs = squash(" ".join(lines.text_of(lines.in_spoken_order(line)) for line in cell_lines))
        if words and _is_cut_by_rule(cell_lines, rules):
            return True
        if ours == theirs:
            continue
        is_missed_by_ocr = not words and _is_scan(words_by_cell)
        has_other_length = abs(len(ours) - len(theirs)) > max(1, 0.25 * len(ours))
        if has_other_length or (not (ours and theirs) and not is_missed_by_ocr):
            return True
        if Levenshtein.distance(ours, theirs) > 0.25 * len(ours):
            num_misread += 1
    return num_misread > max(1, _MAX_MISREAD_SHARE * len(words_by_cell))


def _has_shifted_cells(words_by_cell: dict[Cell, list[Word]]) -> bool:
    """Say whether a cell stands above or below one that the model has put in another column."""
    boxes_by_column = defaultdict(list)
    for cell, words in words_by_cell.items():
        if words and cell.num_columns == 1:
            boxes_by_column[cell.column].append(lines.box_around(words))
    columns = [boxes_by_column[column] for column in sorted(boxes_by_column)]
    return any(
        max(box.x for box in left) > min(box.left for box in right)
        or max(box.right for box in left) > min(box.x for box in right)
        for left, right in pairwise(columns)
    )


def _is_scan(words_by_cell: dict[Cell, list[Word]]) -> bool:
    return any(word.source == "ocr" for words in words_by_cell.values() for word in words)


def _is_cut_by_rule(cell_lines: list[lines.Line], rules: Rules) -> bool:
    """Say whether the model has merged cells that a rule divides."""
    if any(len(lines.phrases_of(line, rules, max_gap=1000)) > 1 for line in cell_lines):
        return True
    boxes = [lines.box_around(line) for line in cell_lines]
    return any(
        above.y < rule.y < box.y
        and rule.left < box.left - 4
        and box.right + 4 < rule.right
        and rule.width > 1.2 * above.width
        for above, box in pairwise(boxes)
        for rule in rules.horizontal
    )

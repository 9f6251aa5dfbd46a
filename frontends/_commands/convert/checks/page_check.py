"""Fills a page's blocks from its witness, adds what they leave out, and gives the verdict."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

import media
from frontends._commands.convert import latex
from frontends._commands.convert.checks import grid, lines
from frontends._commands.convert.checks.anchoring import anchored
from frontends._commands.convert.checks.assignment import assign_words
from frontends._commands.convert.checks.labels import with_values_after_labels
from frontends._commands.convert.checks.lists import with_lists
from frontends._commands.convert.checks.order import (
    in_best_order,
    with_blocks_placed,
    with_paragraphs_joined,
    with_texts_under_headings,
)
from frontends._commands.convert.checks.table_areas import find_tables
from frontends._commands.convert.checks.tables import check_table
from frontends._commands.convert.checks.text import (
    best_lines,
    check_text,
    code_text,
    plain_paragraphs,
)
from frontends._commands.convert.page import TICKED, UNTICKED, Block, Span
from frontends._commands.convert.tokens import squash, tokens, without_commands
from frontends._commands.convert.witness.words import SURE_CONFIDENCE, Witness, Word

_MAX_DOUBTED_SHARE = 0.02
# The model has missed a page's structure if its blocks leave out this many words, and this share.
_MIN_MISSED_WORDS = 40
_MIN_MISSED_SHARE = 0.2
_MAX_PLAIN_SHARE = 0.5
_MIN_LABEL_CONFIDENCE = 0.8  # In a figure, OCR that is less sure than this has read a drawing.
_MAX_CELL_WORDS = 8
# Loose words are a table if they fill this share of its cells. A chart's labels line up by chance.
_MIN_FILL = 0.3
_MIN_PICTURED_FILL = 0.6
_MAX_ILLEGIBLE_SHARE = 0.25
_FORMULA_NUMBER = re.compile(r"\([A-Z]?[\d.]+[a-z]?\)")


class CheckedPage(NamedTuple):
    """A page's blocks after the check, and what the check has found."""

    blocks: list[Block]
    steps: list[str]
    failure: str | None
    agreement: float
    missed_words: list[Word]  # These are so many outside of all blocks that another try may help.


def check_page(blocks: Sequence[Block], witness: Witness) -> CheckedPage:
    """Return the page as the model has structured it and as the witness has spelt it."""
    written = {squash(text) for block in blocks for text in block.text.split()}
    witness = _confirmed_by(written, witness)
    blocks = anchored(blocks, witness)
    words_by_block = assign_words(blocks, witness)
    _return_cells_to_tables(blocks, words_by_block)
    covered = {word for words in words_by_block for word in words}
    uncovered = [word for word in witness.words if word not in covered]
    check = _PageCheck(witness, written & {squash(word.text) for word in witness.words})
    uncovered = check.take_tables(blocks, words_by_block, uncovered)
    for block, words in zip(blocks, words_by_block, strict=True):
        media.check_cancelled()
        check.add_block(block, words)
    check.add_uncovered(uncovered)
    return check.result(uncovered)


def _confirmed_by(written: set[str], witness: Witness) -> Witness:
    """Return the witness, now sure of each word that the model has written too."""
    words = [
        replace(word, confidence=SURE_CONFIDENCE)
        if not word.is_sure and len(word.text) > 2 and squash(word.text) in written
        else word
        for word in witness.words
    ]
    return replace(witness, words=words)


def _return_cells_to_tables(blocks: Sequence[Block], words_by_block: list[list[Word]]) -> None:
    """Move the words of each short text that stands in a table's row to that table."""
    pairs = list(zip(blocks, words_by_block, strict=True))
    for table, table_words in pairs:
        if table.kind != "table" or table.box is None:
            continue
        for block, words in pairs:
            if not _could_be_cell(block, words):
                continue
            box = lines.box_around(words)
            is_inside = box.share_in(table.box) > 0.9
            if is_inside and any(box.top < word.box.y < box.bottom for word in table_words):
                table_words += words
                words.clear()


class _PageCheck:
    """Collects a page's checked blocks, and the reasons to doubt them."""

    def __init__(self, witness: Witness, agreed_words: set[str]) -> None:
        self._witness = witness
        self._agreed_words = agreed_words
        self._blocks: list[Block] = []
        self._found_tables: list[list[Word]] = []
        self._doubts: list[str] = []  # Each is a token that nothing confirms.
        self._faults: list[str] = []
        self._steps: list[str] = []

    def take_tables(
        self, blocks: Sequence[Block], words_by_block: list[list[Word]], uncovered: list[Word]
    ) -> list[Word]:
        """Find the tables, or their rows, that the model left out or wrote as loose texts.

        Their words move within `words_by_block`, or leave it. Return those still uncovered.
        """
        pairs = list(zip(blocks, words_by_block, strict=True))
        tables = [words for block, words in pairs if block.kind == "table"]
        labels = [words for block, words in pairs if _could_be_cell(block, words)]
        free_words = set(uncovered)
        for words in find_tables(
            [*uncovered, *chain(*tables, *labels)], self._witness.rules, _MIN_FILL
        ):
            known = next((table for table in tables if not set(table).isdisjoint(words)), None)
            in_tables = set(chain(*tables))
            added = [word for word in words if word not in in_tables]
            is_missed = len(free_words.intersection(words)) > len(words) / 2
            if known is not None and not is_missed:
                added = [word for word in added if word in free_words]
            elif not is_missed and not self._has_column_of_numbers(words):
                continue
            if known is None:
                self._found_tables.append(added)
            else:
                known += added
            taken = set(added)
            free_words -= taken
            for label in labels:
                label[:] = [word for word in label if word not in taken]
        return [word for word in uncovered if word in free_words]

    def _has_column_of_numbers(self, words: list[Word]) -> bool:
        built = grid.build_grid(words, self._witness.rules)
        counts = Counter(
            cell.column for cell, words in built.words_by_cell.items() if grid.is_number(words)
        )
        return max(counts.values(), default=0) >= max(3, 0.6 * built.num_rows)

    def add_block(self, block: Block, words: list[Word]) -> None:
        """Add one of the model's blocks, with the words that belong to it."""
        if block.kind == "picture":
            self._add_picture(block, words)
        elif not words:
            self._add_unwitnessed(block)
        elif block.kind == "table":
            self._blocks += self._tables(block, words)
        elif block.kind == "formula":
            self._add_formula(block, words)
        elif block.kind == "code":
            self._add_code(block, words)
        else:
            self._add_text(block, words)

    def add_uncovered(self, words: list[Word]) -> None:
        """Add the tables and the text that no block covers, each in its place."""
        added = self._paragraphs(words, is_doubt_counted=True)
        if added:
            self._steps.append("text added")
        for table_words in self._found_tables:
            added += self._tables(Block("table"), table_words)
        boxes = [block.box for block in added if block.box]
        ordered = [added[index] for index in lines.reading_order(boxes)]
        self._blocks = with_blocks_placed(self._blocks, ordered)

    def result(self, uncovered: list[Word]) -> CheckedPage:
        num_tokens = max(
            1, sum(len(tokens(block.text)) for block in self._blocks), len(self._doubts)
        )
        faults = list(self._faults)
        numbers = [token for token in self._doubts if token.isdigit() and len(token) > 1]
        if numbers or len(self._doubts) > max(1, _MAX_DOUBTED_SHARE * num_tokens):
            examples = ", ".join((numbers or self._doubts)[:5])
            faults.append(
                f"{len(self._doubts)} of its {num_tokens} words and numbers are not confirmed by "
                f"a text layer or by OCR, such as {examples}"
            )
        missed_share = len(uncovered) / max(1, len(self._witness.words))
        is_missed = len(uncovered) >= _MIN_MISSED_WORDS and missed_share >= _MIN_MISSED_SHARE
        if is_missed and missed_share > _MAX_PLAIN_SHARE:
            faults.append("the model missed most of it, so it is plain text whose order may be off")
        ordered = in_best_order(self._blocks, self._witness)
        ordered = with_values_after_labels(with_texts_under_headings(ordered), self._witness)
        return CheckedPage(
            blocks=with_lists(with_paragraphs_joined(ordered)),
            steps=list(dict.fromkeys(self._steps)),
            failure="; ".join(dict.fromkeys(faults)) or None,
            agreement=1 - len(self._doubts) / num_tokens,
            missed_words=uncovered if is_missed else [],
        )

    def _add_picture(self, block: Block, words: list[Word]) -> None:
        """Add a picture, and then the tables and the labels in it."""
        self._blocks.append(block)
        labels = _legible(words)
        if len(words) - len(labels) > max(3, _MAX_ILLEGIBLE_SHARE * len(self._witness.words)):
            self._faults.append("much of its text is in a picture, where OCR cannot read it")
        for table_words in find_tables(labels, self._witness.rules, _MIN_PICTURED_FILL):
            self._blocks += self._tables(Block("table"), table_words)
            taken = set(table_words)
            labels = [word for word in labels if word not in taken]
        self._blocks += self._paragraphs(labels, is_doubt_counted=False)

    def _add_unwitnessed(self, block: Block) -> None:
        """Drop a block without words, unless there is ink that only the model could read."""
        block_tokens = tokens(without_commands(block.text))
        others = [other.box for other in self._blocks if other.box]
        is_repeat = block.box is not None and any(block.box.share_in(box) > 0.5 for box in others)
        is_repeat = is_repeat or any(
            squash(other.text) == squash(block.text) for other in self._blocks
        )
        if block_tokens and not is_repeat and self._may_miss_words(block):
            self._blocks.append(block)
            self._doubts += block_tokens
        elif block.kind == "table" and block.box and self._may_miss_words(block) and not is_repeat:
            self._blocks.append(Block("picture", box=block.box))
            self._faults.append("a table on it cannot be read")
        elif block_tokens:
            self._steps.append("text removed")

    def _may_miss_words(self, block: Block) -> bool:
        if block.box is None and self._witness.name not in ("ocr", "none"):
            return False
        return self._witness.has_unread_ink(block.box)

    def _add_text(self, block: Block, words: list[Word]) -> None:
        box = lines.box_around(words)
        if block.kind == "list_item" and block.box and self._witness.name == "ocr":
            box = box._replace(left=block.box.left)  # OCR reads some bullets and skips others.
        may_miss_words = block.box is not None and self._may_miss_words(block)
        checked = check_text(
            block.spans, best_lines(words, block.text), may_miss_words, self._agreed_words
        )
        self._doubts += checked.doubts
        if block.is_ticked and not any(word.text.startswith((TICKED, UNTICKED)) for word in words):
            self._faults.append("the model saw a ticked box that nothing confirms")
            checked = checked._replace(spans=(Span(f"{TICKED} "), *checked.spans))
        if checked.spans:
            self._blocks.append(replace(block, spans=checked.spans, box=box, is_ticked=False))

    def _add_code(self, block: Block, words: list[Word]) -> None:
        code_lines = lines.lines_of(words)
        text = code_text(code_lines)
        self._doubts += tokens(lines.text_of(word for word in words if not word.is_sure))
        self._blocks.append(replace(block, spans=(Span(text),), box=lines.box_around(words)))

    def _add_formula(self, block: Block, words: list[Word]) -> None:
        """Keep the model's LaTeX, and check its digits. A formula's number is added as a tag."""
        formula = block.text
        if not formula or not latex.is_balanced(formula):
            self._faults.append("the model wrote no valid LaTeX for a formula, so it is plain text")
            self._add_text(Block("text"), words)
            return
        written = _digits(without_commands(formula))
        printed = _digits(lines.text_of(words))
        last = max(words, key=lambda word: word.box.right)
        if _FORMULA_NUMBER.fullmatch(last.text) and written + _digits(last.text) == printed:
            formula += f" \\tag{{{last.text[1:-1]}}}"
        elif written != printed and all(word.source == "layer" for word in words):
            self._faults.append("a formula has other digits than the text layer")
        self._blocks.append(
            replace(block, spans=(Span(formula),), box=block.box or lines.box_around(words))
        )

    def _tables(self, block: Block, words: list[Word]) -> list[Block]:
        checked = check_table(block, words, self._witness.rules)
        self._doubts += checked.doubts
        if checked.is_rebuilt:
            self._steps.append("table built from positions")
        if not checked.has_clear_columns:
            self._faults.append("the columns of a table are unclear")
        return checked.blocks

    def _paragraphs(self, words: Iterable[Word], is_doubt_counted: bool) -> list[Block]:
        blocks, doubts = plain_paragraphs(words, self._witness.rules)
        if is_doubt_counted:
            self._doubts += doubts
        return blocks


def _could_be_cell(block: Block, words: list[Word]) -> bool:
    return block.kind in ("text", "heading") and 0 < len(words) <= _MAX_CELL_WORDS


def _digits(text: str) -> Counter[str]:
    return Counter(character for character in squash(text) if character.isdigit())


def _legible(words: Iterable[Word]) -> list[Word]:
    return [word for word in words if word.confidence >= _MIN_LABEL_CONFIDENCE]

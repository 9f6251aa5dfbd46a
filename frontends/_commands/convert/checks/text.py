"""Merges the model's reading of a block with the witness's words.

The witness gives the characters wherever it is sure, and the model gives inline maths. For example,

    model:    Pay  $\\frac{1}{2}$  of  1,2O0  by  Friday  please
    witness:  Pay  1 2             of  1,200  by  Fr1day (unsure)

becomes "Pay $\\frac{1}{2}$ of 1,200 by Friday please", and its last two words are in doubt.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace
from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from frontends._commands.convert.boxes import around
from frontends._commands.convert.checks import lines
from frontends._commands.convert.checks.lines import Line
from frontends._commands.convert.page import Block, Span, plain_text
from frontends._commands.convert.tokens import UNSPACED, squash, tokens, without_commands
from frontends._commands.convert.witness.words import UNKNOWN_SYMBOL, Rules, Word

_MIN_SURE_SHARE = 0.5  # With fewer sure words, OCR cannot read the block's script or hand.
_MIN_KEPT_CONFIDENCE = 0.4
_MIN_OVERRULING_CONFIDENCE = 0.99  # OCR needs this much to overrule the model's spelling of a word.
_SPLIT_NUMBER = re.compile(r"\d[.,]? [.,]?\d|\d [.,/-] \d")
_BROKEN_WORD = re.compile(r"([^\W\d_]+)[-\u2010]$")
# The model copies the signs that bad text layers have for a hyphen at a line's end.
_LINE_END_HYPHEN = re.compile(r"[^\W\d_][-\u203a\xac] [^\W\d_]")
_SPECKS = ("", ".", ",", "`", "'")  # These mean nothing as a paragraph.
_FRACTION_SLASH = "\u2044"
_UNSPACED_EDGE = re.compile(f"[{UNSPACED}\u3000-\u303f\uff00-\uffef]")


class CheckedText(NamedTuple):
    """A block's text, and those of its tokens that only one uncertain reading supports."""

    spans: tuple[Span, ...]
    doubts: list[str]


class _Piece(NamedTuple):
    """A word or an inline formula of either reading. A piece of the model's has no `word`."""

    span: Span
    is_joined: bool
    word: Word | None = None

    @property
    def key(self) -> str:
        if self.span.style == "math":
            return f"${self.span.text}"  # A formula equals no single word.
        return squash(self.span.text) or self.span.text


def best_lines(words: Sequence[Word], model_text: str) -> list[Line]:
    """Return the words as lines: by position, unless the stored order is more like the model's."""
    by_position = lines.lines_of(words)
    as_stored = lines.stored_lines(words)
    if by_position == as_stored:
        return by_position
    wanted = squash(model_text)

    def similarity(candidate: list[Line]) -> float:
        return fuzz.ratio(wanted, squash(" ".join(map(lines.text_of, candidate))))

    return as_stored if similarity(as_stored) > similarity(by_position) + 2 else by_position


def check_text(
    model_spans: Sequence[Span],
    witness_lines: Sequence[Line],
    may_miss_words: bool = False,
    agreed_words: Container[str] = (),
) -> CheckedText:
    """Return the merged text. With `may_miss_words`, the witness has left ink unread here.

    `agreed_words` are the squashed words that both readings have somewhere on the page.
    """
    witnessed = _witness_pieces(witness_lines, plain_text(model_spans))
    modelled = _model_pieces(model_spans)
    num_sure = sum(_is_sure(piece) for piece in witnessed)
    is_readable = num_sure >= _MIN_SURE_SHARE * len(witnessed) or len(witnessed) < 4

    pieces: list[_Piece] = []
    doubts = []
    keys = ([piece.key for piece in modelled], [piece.key for piece in witnessed])
    for tag, start, end, witness_start, witness_end in SequenceMatcher(
        None, *keys, autojunk=False
    ).get_opcodes():
        ours = modelled[start:end]
        theirs = witnessed[witness_start:witness_end]
        if tag == "equal":
            pieces += map(_better_spelling, ours, theirs)
            continue
        if not is_readable and ours:
            chosen, doubted = ours, ours
        else:
            chosen, doubted = _settle(ours, theirs, may_miss_words, agreed_words)
        if not ours and (pieces or len(witnessed) == 1):  # At a text's start, it is a bullet.
            doubts += [piece.span.text for piece in theirs if piece.span.text == UNKNOWN_SYMBOL]
        pieces += chosen
        doubts += tokens(" ".join(piece.span.text for piece in doubted))
    return CheckedText(_spans(pieces), doubts)


def plain_paragraphs(words: Iterable[Word], rules: Rules) -> tuple[list[Block], list[str]]:
    """Return words that the model has not read as paragraphs, and the tokens that are in doubt."""
    blocks = []
    doubts = []
    for paragraph in lines.paragraphs_of(words, rules):
        checked = check_text((), paragraph)
        doubts += checked.doubts
        if plain_text(checked.spans) not in _SPECKS:
            blocks.append(Block("text", checked.spans, around(map(lines.box_around, paragraph))))
    return blocks, doubts


def _is_sure(piece: _Piece) -> bool:
    return piece.word is not None and piece.word.is_sure


def _is_from_ocr(piece: _Piece) -> bool:
    return piece.word is not None and piece.word.source == "ocr"


def _better_spelling(ours: _Piece, theirs: _Piece) -> _Piece:
    """Choose between two pieces that differ at most in case, punctuation and style."""
    if not _is_from_ocr(theirs):
        return theirs
    is_number = any(character.isdigit() for character in theirs.span.text)
    return theirs if is_number and _is_sure(theirs) and not ours.span.style else ours


def _settle(
    ours: list[_Piece], theirs: list[_Piece], may_miss_words: bool, agreed_words: Container[str]
) -> tuple[list[_Piece], list[_Piece]]:
    """Return the pieces to write where the two readings differ, and those that are in doubt."""
    if not theirs:
        return (ours, ours) if may_miss_words else ([], [])
    our_text = squash(" ".join(_printed(piece.span) for piece in ours))
    their_text = squash(" ".join(piece.span.text for piece in theirs))
    if any(piece.span.style == "math" for piece in ours):
        if same_symbols(our_text, their_text):
            return ours, []
    elif our_text and our_text == their_text and all(map(_is_from_ocr, theirs)):
        # They differ in spaces. OCR loses some between words, and the model adds some to numbers.
        our_words = " ".join(piece.span.text for piece in ours)
        has_hyphen = any("-" in piece.span.text for piece in theirs)
        is_hyphenated = _LINE_END_HYPHEN.search(our_words) and not has_hyphen
        is_broken = is_hyphenated or "\xad" in our_words or _SPLIT_NUMBER.search(our_words)
        return (theirs if is_broken and not any(piece.span.style for piece in ours) else ours), []

    if len(ours) == len(theirs):
        choices = [_choose(*pair, agreed_words) for pair in zip(ours, theirs, strict=True)]
        doubted = [piece for piece, is_doubted in choices if is_doubted]
        return [piece for piece, _ in choices], doubted
    unsure = [piece for piece in theirs if not _is_sure(piece)]
    if not unsure:
        return theirs, []
    if ours and len(unsure) == len(theirs):
        return ours, ours
    kept = [
        piece for piece in theirs if piece.word and piece.word.confidence >= _MIN_KEPT_CONFIDENCE
    ]
    return kept, [piece for piece in unsure if len(piece.span.text) > 1]


def _choose(ours: _Piece, theirs: _Piece, agreed_words: Container[str]) -> tuple[_Piece, bool]:
    """Return the likelier of two different readings of one word, and whether it is in doubt.

    On worn print, OCR is often sure of a word such as "tbe", which the model reads right.
    """
    are_words = ours.key.isalpha() and theirs.key.isalpha() and len(ours.key) > 1
    if theirs.word and _is_from_ocr(theirs) and are_words and theirs.key not in agreed_words:
        is_alike = Levenshtein.distance(ours.key, theirs.key) <= 2
        if is_alike and ours.key in agreed_words:
            return ours, False
        if is_alike and theirs.word.confidence < _MIN_OVERRULING_CONFIDENCE:
            return ours, True
    return (theirs, False) if _is_sure(theirs) else (ours, True)


def _printed(span: Span) -> str:
    return without_commands(span.text) if span.style == "math" else span.text


def same_symbols(formula: str, printed: str) -> bool:
    """Say whether two squashed texts have the same digits and much the same letters, in any order.

    LaTeX spells Greek letters and functions as commands, so their letters are missing from it.
    """
    ours = Counter(formula)
    theirs = Counter(character for character in printed if character.isascii())
    different = (ours - theirs) + (theirs - ours)
    if any(character.isdigit() for character in different):
        return False
    return different.total() <= max(4, 0.4 * len(printed))


def _model_pieces(spans: Iterable[Span]) -> list[_Piece]:
    pieces = []
    follows_space = True
    for span in spans:
        if span.style == "math":
            pieces.append(_Piece(span, is_joined=not follows_space))
            follows_space = False
            continue
        for match in re.finditer(rf"[{UNSPACED}]|[^\s{UNSPACED}]+|\s+", span.text):
            if not match[0].isspace():
                pieces.append(_Piece(Span(match[0], span.style), is_joined=not follows_space))
            follows_space = match[0].isspace()
    return pieces


def _witness_pieces(witness_lines: Iterable[Line], model_text: str) -> list[_Piece]:
    """Return the lines' words in order, with those that a line's end has broken made whole."""
    pieces: list[_Piece] = []
    for line in witness_lines:
        for position, word in enumerate(lines.in_spoken_order(line)):
            text = word.text
            is_joined = word.is_joined and position > 0
            if position == 0 and pieces:
                last = pieces[-1]
                whole = _rejoined(last.span.text, text, model_text)
                if whole and last.word:
                    pieces.pop()
                    text = whole
                    is_joined = last.is_joined
                    word = replace(word, confidence=min(word.confidence, last.word.confidence))
                else:
                    edges = (last.span.text[-1], text[0])
                    is_joined = all(map(_UNSPACED_EDGE.match, edges))
            for part in re.findall(rf"[{UNSPACED}]|[^{UNSPACED}]+", text):
                pieces.append(_Piece(Span(part, word.script, word.link), is_joined, word))
                is_joined = True
    return pieces


def _rejoined(end: str, start: str, model_text: str) -> str | None:
    """Return the word that a hyphen has broken across two lines, or None if these are two words."""
    if len(end) < 2 or end[-1] not in "-\u2010" or not end[-2].isalnum() or not start[0].isalnum():
        return None
    broken = _BROKEN_WORD.search(end)
    is_compound = "-" in end[:-1] or "/" in end or not broken or not start[0].islower()
    if broken and f"{broken[1]}-{start[:3]}" in model_text:
        is_compound = True
    return end + start if is_compound else end[:-1] + start


def _spans(pieces: Iterable[_Piece]) -> tuple[Span, ...]:
    """Return the pieces with their spaces, in as few spans as their styles and links allow."""
    spans: list[Span] = []
    for piece in pieces:
        if spans and piece.span.text.startswith(_FRACTION_SLASH):  # A numerator is no exponent.
            spans[-1] = replace(spans[-1], style="") if spans[-1].style == "sup" else spans[-1]
        if spans and not piece.is_joined:
            is_same = (spans[-1].style, spans[-1].link) == (piece.span.style, piece.span.link)
            spans.append(replace(piece.span, text=" ") if is_same else Span(" "))
        spans.append(piece.span)
    groups = groupby(spans, lambda span: (span.style, span.link))
    return tuple(Span(plain_text(group), style, link) for (style, link), group in groups)


def code_text(witness_lines: Sequence[Line]) -> str:
    """Return the lines with their indentation, spaces and empty lines, as their positions show."""
    words = [word for line in witness_lines for word in line]
    letter_width = sum(word.box.width for word in words) / sum(len(word.text) for word in words)
    letter_width = max(1, letter_width)
    left = min(word.box.left for word in words)
    text = ""
    last_line = None
    for line in witness_lines:
        if last_line is not None:
            is_after_empty_line = line[0].box.top - last_line[0].box.bottom > line[0].box.height
            text += "\n\n" if is_after_empty_line else "\n"
        right = left
        for position, word in enumerate(line):
            min_spaces = 0 if position == 0 or word.is_joined else 1
            text += " " * max(min_spaces, round((word.box.left - right) / letter_width)) + word.text
            right = word.box.right
        last_line = line
    return text

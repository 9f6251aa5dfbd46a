"""Follows a reply as it streams, and cuts it short when more of it would be of no use.

It runs on the event loop, so it looks only at what is new.
"""

import re
from typing import NamedTuple

import numpy as np

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.checks import grid
from frontends._commands.convert.model import doctags
from frontends._commands.convert.tokens import squash
from frontends._commands.convert.witness.words import Witness

_LOOK_INTERVAL_CHARACTERS = 48
_SHORT_LOOP = re.compile(r"([^<>]{1,12}?)\1{59,}[^<>]{0,12}$")
_MAX_IDLE_BLOCKS = 5
_TAIL_LETTERS = 24
# A ruled table with this many words takes the model long, and its rules give its cells anyway.
_MIN_SKIPPED_TABLE_WORDS = 250
_MAX_UNREAD_CHARACTERS = 6000  # A block may be this long where the witness could not read.


class Cut(NamedTuple):
    """Holds the reply as it is kept, and why it was cut."""

    text: str
    step: str


class _OpenBlock(NamedTuple):
    """The last block that the model has begun."""

    tag: str
    start: int  # Its text starts at this index of the reply.
    max_characters: int


class MarkdownWatcher:
    """Cuts a reply that is much longer than the page's text."""

    def __init__(self, witness: Witness) -> None:
        num_characters = sum(len(word.text) + 1 for word in witness.words)
        # A table in HTML has some twenty characters of tags for each cell.
        self._max_characters = 2 * num_characters + 20 * len(witness.words) + 1000
        if witness.has_unread_ink(None):
            self._max_characters += _MAX_UNREAD_CHARACTERS

    def look(self, reply: str) -> Cut | None:
        """Return the cut, if the reply should end here."""
        if len(reply) > self._max_characters:
            return Cut(reply, "loop stopped")
        return None


class DocTagsWatcher:
    """Ends a reply whose block outgrows the words in its box, or that covers no more words."""

    def __init__(self, witness: Witness, size: tuple[int, int]) -> None:
        self._witness = witness
        self._size = size
        self._letters = squash(" ".join(word.text for word in witness.words))
        self._centres = np.array([(word.box.x, word.box.y) for word in witness.words]).reshape(
            -1, 2
        )
        self._is_covered = np.zeros(len(witness.words), bool)
        self._boxes: list[Box] = []
        self._num_idle_blocks = 0  # So many of the last blocks have covered nothing new.
        self._block: _OpenBlock | None = None
        self._position = 0  # Openings have been seen up to this index.
        self._last_length = 0

    def look(self, reply: str) -> Cut | None:
        """Return the cut, if the reply should end here."""
        if len(reply) < self._last_length + _LOOK_INTERVAL_CHARACTERS:
            return None
        self._last_length = len(reply)
        for opening in doctags.OPENING.finditer(reply, self._position):
            self._position = opening.end()
            cut = self._begin_block(reply, opening)
            if cut:
                return cut
        block = self._block
        if block is None:
            return None
        content = reply[block.start :]
        if f"</{block.tag}>" in content:
            is_endless = len(content.partition(f"</{block.tag}>")[2]) > 1000
            return Cut(reply[:-1000], "loop stopped") if is_endless else None
        loop = _SHORT_LOOP.search(content[-800:])
        if loop:
            return Cut(reply[: -len(loop[0])], "loop stopped")
        text = doctags.without_tags(content)
        if len(text) > block.max_characters and not self._is_on_the_page(text):
            # What is kept ends before a space or a tag, so that it cuts no word in two.
            kept = re.sub(r"[ <][^ <]*$", "", content[: len(content) // 3])
            return Cut(reply[: block.start] + kept, "loop stopped")
        return None

    def _is_on_the_page(self, text: str) -> bool:
        """Say whether a block's last words are the page's, so that only its box is wrong."""
        letters = squash(text)
        tail = letters[-_TAIL_LETTERS:]
        return bool(tail) and letters.count(tail) <= self._letters.count(tail)

    def _begin_block(self, reply: str, opening: re.Match[str]) -> Cut | None:
        tag = opening["tag"]
        box = doctags.located_box(map(int, opening.groups()[1:]), self._size).grown(5, 3)
        is_inside = ((self._centres >= box[:2]) & (self._centres <= box[2:])).all(axis=1)
        words = [self._witness.words[index] for index in np.flatnonzero(is_inside)]
        has_unread_ink = self._witness.has_unread_ink(box)
        is_new_area = all(box.share_in(other) < 0.6 for other in self._boxes)
        is_useful = (is_inside & ~self._is_covered).any() or (has_unread_ink and is_new_area)
        self._num_idle_blocks = 0 if is_useful else self._num_idle_blocks + 1
        if self._num_idle_blocks >= _MAX_IDLE_BLOCKS:
            return Cut(reply[: opening.start()], "repeat stopped")
        if tag not in ("picture", "chart", "key_value_region", "form", "inline"):
            self._is_covered |= is_inside
            self._boxes.append(box)
        elif is_new_area:
            self._boxes.append(box)

        num_characters = sum(len(word.text) + 1 for word in words)
        max_characters = (12 if tag == "formula" else 2) * num_characters + 400
        if has_unread_ink:
            max_characters += min(_MAX_UNREAD_CHARACTERS, round(box.area / 200))
        self._block = _OpenBlock(tag, opening.end(), max_characters)
        is_large_table = tag == "otsl" and len(words) >= _MIN_SKIPPED_TABLE_WORDS
        if (
            is_large_table
            and self._witness.name != "ocr"
            and len(grid.column_rules(words, self._witness.rules)) > 2
        ):
            return Cut(reply[: opening.end()], "table built from positions")
        return None

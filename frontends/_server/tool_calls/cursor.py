"""Lets a parser be written from left to right, although its text arrives in chunks.

A parser is a generator. It calls the cursor's methods with `yield from`, and they pause it whenever
they need more text. Whoever drives it calls `extend` with a new chunk, and then `next`.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
# This is a part of a parser. It yields whenever it needs more text, and returns a T when done.
Parsing: TypeAlias = Generator[None, None, T]


class Cursor:
    """A position in a text that is still growing. A mark is a literal string to look for."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0

    @property
    def unread(self) -> str:
        """Return the text that has arrived and has not been consumed."""
        return self._text[self._position :]

    def extend(self, chunk: str) -> None:
        """Append a chunk, and drop the text that has been consumed."""
        self._text = self.unread + chunk
        self._position = 0

    def stream_until(self, write: Callable[[str], object], *marks: str) -> Parsing[str]:
        """Consume the text through the first of `marks`, and return that mark.

        The text before it goes to `write` as soon as it cannot be the start of a mark. With the
        mark `<tool_call>`, the chunk `See <to` writes `See ` and holds `<to` back.
        """
        pattern = re.compile("|".join(map(re.escape, marks)))
        sorted_marks = sorted(marks)
        max_mark_length = max(map(len, marks))
        while True:
            match = pattern.search(self._text, self._position)
            if match:
                break
            text = self.unread
            # The last candidate is the empty suffix, which starts every mark.
            candidates = range(max(0, len(text) - max_mark_length), len(text) + 1)
            num_safe = next(start for start in candidates if _is_prefix(text[start:], sorted_marks))
            write(text[:num_safe])
            self._position += num_safe
            yield
        write(self._text[self._position : match.start()])
        self._position = match.end()
        return match[0]

    def read_until(self, *marks: str) -> Parsing[tuple[str, str]]:
        """Consume the text through the first of `marks`. Return what precedes it, and the mark."""
        chunks: list[str] = []
        mark = yield from self.stream_until(chunks.append, *marks)
        return "".join(chunks), mark

    def take(self, *marks: str) -> Parsing[str | None]:
        """Consume and return the one of `marks` that comes next, or return None if none does."""
        while True:
            for mark in marks:
                if self._text.startswith(mark, self._position):
                    self._position += len(mark)
                    return mark
            unread = self.unread
            if not any(mark.startswith(unread) for mark in marks):
                return None
            yield

    def take_sorted(self, marks: list[str]) -> Parsing[str | None]:
        """Consume and return the one of many `marks` that comes next, or return None.

        It searches by bisection, so the marks must be sorted, and none may start with another.
        """
        length = 0
        while True:
            prefix = self._text[self._position : self._position + length]
            index = bisect_left(marks, prefix)
            if index == len(marks) or not marks[index].startswith(prefix):
                return None
            if marks[index] == prefix:
                self._position += length
                return prefix
            length += 1
            while self._position + length > len(self._text):
                yield

    def take_all(self) -> str:
        """Consume and return all the text that has arrived."""
        text = self.unread
        self._position = len(self._text)
        return text


def _is_prefix(text: str, sorted_marks: list[str]) -> bool:
    """Return whether any of the marks starts with `text`."""
    index = bisect_left(sorted_marks, text)
    return index < len(sorted_marks) and sorted_marks[index].startswith(text)

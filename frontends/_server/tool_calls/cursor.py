"""Lets a parser be written from left to right, though its text comes in pieces."""

import re
from bisect import bisect_left
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]  # pauses whenever it needs more text


class Cursor:
    def __init__(self) -> None:
        self._text, self._at = "", 0

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def extend(self, text: str) -> None:
        self._text, self._at = self.unread + text, 0

    def relay(self, write: Callable[[str], object], *marks: str) -> Steps[str]:
        """Read past the first of `marks`. What precedes it is written as soon as that is sure."""
        pattern = re.compile("|".join(map(re.escape, marks)))
        in_order = sorted(marks)
        longest = max(map(len, marks))
        while not (found := pattern.search(self._text, self._at)):
            text = self.unread
            ends = range(max(0, len(text) - longest), len(text) + 1)
            sure = next(at for at in ends if _starts_any(text[at:], in_order))
            write(text[:sure])
            self._at += sure
            yield
        write(self._text[self._at : found.start()])
        self._at = found.end()
        return found[0]

    def until(self, *marks: str) -> Steps[tuple[str, str]]:
        """What precedes the first of `marks`, and that mark."""
        pieces: list[str] = []
        mark = yield from self.relay(pieces.append, *marks)
        return "".join(pieces), mark

    def take(self, *marks: str) -> Steps[str | None]:
        """Read one of `marks`, if it comes next."""
        while True:
            for mark in marks:
                if self._text.startswith(mark, self._at):
                    self._at += len(mark)
                    return mark
            unread = self.unread
            if not any(mark.startswith(unread) for mark in marks):
                return None
            yield

    def take_sorted(self, marks: list[str]) -> Steps[str | None]:
        """Do as `take` does, by bisection. The marks are sorted, and none starts with another."""
        size = 0
        while True:
            start = self._text[self._at : self._at + size]
            index = bisect_left(marks, start)
            if index == len(marks) or not marks[index].startswith(start):
                return None
            if marks[index] == start:
                self._at += size
                return start
            size += 1
            while self._at + size > len(self._text):
                yield

    def take_all(self) -> str:
        text = self.unread
        self._at = len(self._text)
        return text


def _starts_any(text: str, sorted_marks: list[str]) -> bool:
    index = bisect_left(sorted_marks, text)
    return index < len(sorted_marks) and sorted_marks[index].startswith(text)

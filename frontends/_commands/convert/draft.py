"""A file's pages as they finish, kept in a hidden file until its Markdown is whole."""

import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from media import content_hash

_MARK = re.compile(rb"^<!-- foveal: (page \d+ failed: .*) -->", re.MULTILINE)


class Page(msgspec.Struct, frozen=True):
    number: int
    markdown: str
    failure: str | None = None  # `markdown` is then what was read before it

    def text(self, numbered: bool) -> str:
        heading = f"<!-- page {self.number} -->" if numbered else ""
        why = " ".join((self.failure or "").split())
        mark = f"<!-- foveal: page {self.number} failed: {why} -->" if self.failure else ""
        return "\n\n".join(filter(None, [heading, self.markdown, mark]))


class _Line(msgspec.Struct, frozen=True):
    key: str
    page: Page


def marked_failures(target: Path) -> list[str]:
    """Those that an earlier run left in its Markdown."""
    return [mark.decode(errors="replace") for mark in _MARK.findall(target.read_bytes())]


class Draft:
    """`key` stands for the source and the way it is read. Pages under another key do not count."""

    def __init__(self, target: Path, key: str) -> None:
        self._target, self._key = target, key
        # Not the target's own name, which may leave no room for more letters.
        self._path = target.with_name(f".foveal-{content_hash(os.fsencode(target.name))[:16]}")
        self.pages: dict[int, Page] = {}

    def load(self) -> Self:
        """Take up the pages that an earlier run finished. Those that failed get another try."""
        self.pages = {}
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for text in file:
                with suppress(msgspec.DecodeError, UnicodeError):  # a kill has torn it
                    if (line := msgspec.json.decode(text, type=_Line)).key == self._key:
                        self.pages[line.page.number] = line.page
        return self

    def __enter__(self) -> Self:
        self._file = self._path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return self.load()
        except OSError as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise OSError(f"another run is writing {self._target}") from None
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._file.close()

    def add(self, page: Page) -> None:
        self.pages[page.number] = page
        if not page.failure:  # the line break comes first, to end a torn line
            self._file.write(b"\n" + msgspec.json.encode(_Line(self._key, page)))

    def publish(self, force: bool) -> None:
        texts = [page.text(len(self.pages) > 1) for _, page in sorted(self.pages.items())]
        unfinished = self._path.with_name(f"{self._path.name}.part")
        try:
            with unfinished.open("wb") as file:
                file.write("\n\n".join(texts).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            if not force and os.path.lexists(self._target):
                raise OSError(f"{self._target} has appeared meanwhile; --force would replace it")
            unfinished.replace(self._target)
        finally:
            unfinished.unlink(missing_ok=True)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

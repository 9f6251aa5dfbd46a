"""Keeps a file's pages in a hidden file as they finish, until its Markdown is whole.

It runs on the event loop, except for `publish`, which runs in a worker thread. Later runs read the
hidden file and the marks of failed pages, so the structs' fields and the marks must not change.
"""

import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from media import content_hash

_FAILURE_MARK = re.compile(rb"^<!-- foveal: (page \d+ failed: .*) -->", re.MULTILINE)


class ConvertedPage(msgspec.Struct, frozen=True):
    """Holds one page's Markdown. After a `failure`, that is what was read before it."""

    number: int
    markdown: str
    failure: str | None = None

    def text(self, numbered: bool) -> str:
        """Return the page as it appears in the Markdown file, with a mark if it has failed."""
        paragraphs = []
        if numbered:
            paragraphs.append(f"<!-- page {self.number} -->")
        if self.markdown:
            paragraphs.append(self.markdown)
        if self.failure:
            reason = " ".join(self.failure.split())
            paragraphs.append(f"<!-- foveal: page {self.number} failed: {reason} -->")
        return "\n\n".join(paragraphs)


class _DraftLine(msgspec.Struct, frozen=True):
    """Is one line of the hidden file."""

    key: str
    page: ConvertedPage


def marked_failures(target: Path) -> list[str]:
    """Return the failures that an earlier run has marked in this Markdown file."""
    marks = _FAILURE_MARK.findall(target.read_bytes())
    return [mark.decode(errors="replace") for mark in marks]


class MarkdownDraft:
    """Collects the pages that will become the Markdown file `target`.

    `source_hash` stands for the source and the way it is read. Pages that were stored under another
    hash do not count. To add pages, enter the draft, which locks it against other runs.
    """

    def __init__(self, target: Path, source_hash: str) -> None:
        self.pages: dict[int, ConvertedPage] = {}
        self._target = target
        self._source_hash = source_hash
        # The target's name is hashed, as it may be too long to take any more letters.
        name_hash = content_hash(os.fsencode(target.name))[:16]
        self._path = target.with_name(f".foveal-{name_hash}")

    def load(self) -> None:
        """Read the pages that an earlier run finished. Those that failed get another try."""
        self.pages = {}
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for text in file:
                try:
                    line = msgspec.json.decode(text, type=_DraftLine)
                except (msgspec.DecodeError, UnicodeError):  # A kill may have torn the line.
                    continue
                if line.key == self._source_hash:
                    self.pages[line.page.number] = line.page

    def __enter__(self) -> Self:
        self._file = self._path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.load()
        except OSError as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise OSError(f"another run is writing {self._target}") from None
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._file.close()

    def add(self, page: ConvertedPage) -> None:
        """Add the page, and store it for later runs unless it has failed."""
        self.pages[page.number] = page
        if not page.failure:
            line = _DraftLine(key=self._source_hash, page=page)
            # The line break comes first, so that it ends a line that a kill has torn.
            self._file.write(b"\n" + msgspec.json.encode(line))

    def publish(self, force: bool) -> None:
        """Write the Markdown file atomically. Only with `force` does it replace one that exists."""
        numbered = len(self.pages) > 1
        texts = [self.pages[number].text(numbered) for number in sorted(self.pages)]
        temporary = self._path.with_name(f"{self._path.name}.part")
        try:
            with temporary.open("wb") as file:
                file.write("\n\n".join(texts).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            if not force and os.path.lexists(self._target):
                raise OSError(f"{self._target} has appeared meanwhile; --force would replace it")
            temporary.replace(self._target)
        finally:
            temporary.unlink(missing_ok=True)

    def discard(self) -> None:
        """Delete the hidden file."""
        self._path.unlink(missing_ok=True)

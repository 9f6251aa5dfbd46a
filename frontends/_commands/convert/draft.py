"""Keeps a file's pages in a hidden file as they finish, until all of them are done.

It runs on the event loop. Later runs read the hidden file, so its lines must keep their meaning.
Each is a JSON object with a `key` and one page. A `checked` or an `unchecked` page has blocks. A
`page` has Markdown that is yet to be checked, and is only ever read.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from frontends._commands.convert.page import ConvertedPage
from media import content_hash


class _MarkdownPage(msgspec.Struct, frozen=True):
    number: int
    markdown: str


class _DraftLine(msgspec.Struct, frozen=True, omit_defaults=True):
    """Is one line of the hidden file."""

    key: str
    checked: ConvertedPage | None = None
    unchecked: ConvertedPage | None = None
    page: _MarkdownPage | None = None


class Draft:
    """Collects the pages that will become the file `target`.

    `key` stands for the source and the way it is read. Pages that were stored under another key do
    not count. To add pages, enter the draft, which locks it against other runs.
    """

    def __init__(self, target: Path, key: str, is_checking: bool) -> None:
        self.pages: dict[int, ConvertedPage] = {}
        self.markdown_by_page: dict[int, str] = {}
        self._target = target
        self._key = key
        self._is_checking = is_checking
        # The target's name is hashed, as it may be too long to take any more letters.
        name_hash = content_hash(os.fsencode(target.name))[:16]
        self._path = target.with_name(f".foveal-{name_hash}")
        self.temporary_path = self._path.with_name(f"{self._path.name}.part")

    def load(self) -> None:
        """Read the pages that an earlier run finished. Those that failed get another try."""
        self.pages = {}
        self.markdown_by_page = {}
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for text in file:
                try:
                    line = msgspec.json.decode(text, type=_DraftLine)
                except (msgspec.DecodeError, UnicodeError):  # A kill may have torn the line.
                    continue
                if line.key != self._key:
                    continue
                page = line.checked if self._is_checking else line.unchecked
                if page is not None:
                    self.pages[page.number] = page
                if line.page is not None:
                    self.markdown_by_page[line.page.number] = line.page.markdown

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
        if page.failure:
            return
        if self._is_checking:
            line = _DraftLine(self._key, checked=page)
        else:
            line = _DraftLine(self._key, unchecked=page)
        # The line break comes first, so that it ends a line that a kill has torn.
        self._file.write(b"\n" + msgspec.json.encode(line))

    def discard(self) -> None:
        """Delete the hidden file."""
        self._path.unlink(missing_ok=True)

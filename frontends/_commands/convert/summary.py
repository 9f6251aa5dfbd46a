"""Tells the user of a conversion's failures, and sums it up. It runs on the event loop."""

import sys
from collections.abc import Container
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from frontends._commands.flags.advice import advice

EXIT_SOME_FAILED = 3

_Unit = Literal["page", "file", "folder"]


def print_note(line: str) -> None:
    """Print a line on standard error, without breaking a progress bar."""
    tqdm.write(line, sys.stderr)


class ConversionSummary:
    """Counts what a run has done. `flags` are those of the command, which an error may name."""

    def __init__(self, flags: Container[str], format_name: str) -> None:
        self.num_written_files = 0
        self.num_existing_files = 0  # These had been converted already.
        self.num_converted_pages = 0
        self.num_resumed_pages = 0  # Of the converted pages, an earlier run had finished these.
        self._num_failed: dict[_Unit, int] = {"page": 0, "file": 0, "folder": 0}
        self._flags = flags
        self._format_name = format_name

    def report_failure(self, source: Path, reason: object, unit: _Unit) -> None:
        """Print why a page, a file or a folder has failed, and count it."""
        self._num_failed[unit] += 1
        message = str(reason) if isinstance(reason, OSError) else advice(reason, self._flags)
        message = message.replace("expected an image", "expected a PDF or an image")
        print_note(f"{source}: {message}")

    def report_unreadable_folder(self, error: OSError) -> None:
        """Report a folder that cannot be listed as a failure."""
        reason = f"cannot read the folder: {error.strerror}"
        self.report_failure(Path(error.filename), reason, "folder")

    def print_totals(self) -> None:
        """Print the line with which a run ends."""
        pages = _count_noun(self.num_converted_pages, "page")
        files = _count_noun(self.num_written_files, "file")
        line = f"{pages} converted in {files}"
        if self.num_resumed_pages:
            line += f" ({self.num_resumed_pages} by an earlier run)"
        for unit, count in self._num_failed.items():
            if count:
                line += f", {_count_noun(count, unit)} failed"
        if self.num_existing_files:
            existing = _count_noun(self.num_existing_files, "file")
            line += f". {existing} had {self._format_name} already; --force replaces it"
        print_note(f"{line}.")

    @property
    def exit_code(self) -> int:
        """Return the command's exit code."""
        return EXIT_SOME_FAILED if any(self._num_failed.values()) else 0


def _count_noun(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"

"""Runs the parts of a benchmark within a deadline, and goes on whatever happens to one of them."""

import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from bench.harness.report import Row, row, table


class Parts:
    """Collects the figures of a benchmark's parts, and writes each to `output` as it arrives.

    All the parts together have `seconds`. Child processes are forked from a server that has
    imported the module `preload`, so they start in a moment. They can use the GPU as long as that
    import leaves it untouched.
    """

    def __init__(self, output: Path, seconds: float, preload: str) -> None:
        self.rows: list[Row] = []
        self._output = output
        self._deadline = time.monotonic() + seconds
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([preload])

    def seconds_left(self, at_most: float) -> float:
        """Return the seconds until the benchmark's deadline, but no more than `at_most`."""
        return max(0, min(at_most, self._deadline - time.monotonic()))

    def add(self, rows: list[Row]) -> None:
        """Record figures, print them, and write all the figures so far to figures.json."""
        self.rows += rows
        _, _, table_without_headings = table(rows).partition("\n")
        print(table_without_headings, file=sys.stderr, flush=True)
        (self._output / "figures.json").write_bytes(msgspec.json.encode(self.rows))

    def fail(self, name: str, cause: str) -> None:
        """Record a part's failure as a missed target, and append its cause to failures.txt."""
        with open(self._output / "failures.txt", "a") as file:
            file.write(f"{name}\n{cause}\n\n")
        self.add([row(f"{name}: failed", 1, at_most=0)])

    def run_isolated(
        self, name: str, seconds: float, work: Callable[..., list[Row]], *args: Any
    ) -> None:
        """Run `work(*args)` in a child process for up to `seconds`, and record its outcome."""
        parent_pipe, child_pipe = self._context.Pipe()
        process = self._context.Process(target=_run_in_child, args=(child_pipe, work, args))
        process.start()
        child_pipe.close()
        try:
            if parent_pipe.poll(self.seconds_left(seconds)):
                rows_or_cause = parent_pipe.recv()
            else:
                rows_or_cause = "It ran out of time."
        except EOFError:
            rows_or_cause = "Its process died."
        finally:
            process.kill()
            process.join()

        if isinstance(rows_or_cause, str):
            self.fail(name, rows_or_cause)
        else:
            self.add(rows_or_cause)


def _run_in_child(pipe: Connection, work: Callable[..., list[Row]], args: tuple[Any, ...]) -> None:
    """Send the parent the rows that `work` returns, or the traceback of what it raises."""
    try:
        pipe.send(work(*args))
    except Exception:
        pipe.send(traceback.format_exc())

"""The parts of a benchmark that must end in time, and go on whatever happens to one of them."""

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
    """Writes each figure as soon as it has it."""

    def __init__(self, output: Path, seconds: float, preload: str) -> None:
        self.rows: list[Row] = []
        self._output, self._end = output, time.monotonic() + seconds
        # Its children start in a moment. They can use the GPU if `preload` leaves it untouched.
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload([preload])

    def seconds(self, at_most: float) -> float:
        return max(0, min(at_most, self._end - time.monotonic()))

    def add(self, rows: list[Row]) -> None:
        self.rows += rows
        print(table(rows).partition("\n")[2], file=sys.stderr, flush=True)
        (self._output / "figures.json").write_bytes(msgspec.json.encode(self.rows))

    def fail(self, name: str, cause: str) -> None:
        with open(self._output / "failures.txt", "a") as file:
            file.write(f"{name}\n{cause}\n\n")
        self.add([row(f"{name}: failed", 1, at_most=0)])

    def apart(self, name: str, seconds: float, work: Callable[..., list[Row]], *args: Any) -> None:
        ours, theirs = self._processes.Pipe()
        process = self._processes.Process(target=_child, args=(theirs, work, args))
        process.start()
        theirs.close()
        try:
            result = ours.recv() if ours.poll(self.seconds(seconds)) else "It ran out of time."
        except EOFError:
            result = "Its process died."
        finally:
            process.kill()
            process.join()
        if isinstance(result, str):
            self.fail(name, result)
        else:
            self.add(result)


def _child(pipe: Connection, work: Callable[..., list[Row]], args: tuple[Any, ...]) -> None:
    try:
        pipe.send(work(*args))
    except Exception:
        pipe.send(traceback.format_exc())

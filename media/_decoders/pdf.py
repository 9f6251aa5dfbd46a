"""Measuring and rendering PDF pages in other processes, which can be killed.

PDFium is not thread-safe, and one page can take minutes, fill the memory or crash it. The processes
are plain subprocesses, because `multiprocessing` lets no daemon have children, and hypercorn's
workers are daemons.
"""

import json
import math
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image

from media._decoders import pdf_worker
from media._errors import MediaError, MediaTooLarge
from media._policy import DEFAULT_POLICY, MAX_PAGES, Policy, check_pixels
from media._pool import check_cancelled

_WATCH_SECONDS = 0.01
_MIN_START_SECONDS = 5.0  # A short `page_timeout` is meant for pages, and not for Python's start.
_EXIT_SECONDS = 1.0
_IDLE_BYTES = 76 * 2**20  # A process that keeps more after a job is replaced.
_MEMORY = 2**30
_MOST_CHARACTERS = 2**16


class _OverTime(Exception):
    pass


class _OverMemory(Exception):
    pass


class _Process:
    """A worker process, which one thread uses at a time.

    No read or write blocks for longer than `_WATCH_SECONDS`, so the deadline, the memory cap and
    cancellation hold whatever state the worker is in.
    """

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_WATCH_SECONDS)
        with theirs:
            # In a session of its own, so that Ctrl-C leaves it to the requests that are draining.
            self._child = psutil.Popen(
                [sys.executable, "-P", pdf_worker.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._ready = False
        self._deadline = 0.0
        self._max_resident = math.inf
        self._next_memory_check = 0.0

    @property
    def reusable(self) -> bool:
        return self._child.poll() is None and self._resident() <= _IDLE_BYTES

    def _resident(self) -> int:
        with suppress(psutil.NoSuchProcess):  # The socket will say so.
            return int(self._child.memory_info().rss)
        return 0

    def kill(self) -> int:
        """Return its exit code, which is its own if it had ended already."""
        if self._child.poll() is None:
            self._child.kill()
        self._socket.close()
        with suppress(psutil.TimeoutExpired):  # A process that waits for a dead disk ends later.
            return self._child.wait(_EXIT_SECONDS) or 0
        return -signal.SIGKILL

    def ask(
        self, data: bytes, job: dict[str, object], memory: int, seconds: float
    ) -> tuple[bytes, bytearray]:
        """Return the kind of its answer, and the answer. If this raises, it must be killed."""
        if not self._ready:
            self._await_start(max(seconds, _MIN_START_SECONDS))
        job = job | {"size": len(data), "memory": memory, "seconds": seconds}
        self._deadline = time.monotonic() + seconds
        self._max_resident = self._resident() + memory
        self._next_memory_check = 0.0
        try:
            self._send(pdf_worker.JOB, json.dumps(job).encode())
            return self._serve_blocks(memoryview(data))
        except _OverMemory:
            cause = f"reading the PDF takes more than {memory:,} bytes of memory"
            raise MediaTooLarge(cause) from None
        except _OverTime:
            pass
        except (EOFError, OSError):
            if self.kill() != -signal.SIGALRM:
                raise MediaError("the PDF is damaged: it crashed the renderer") from None
        raise MediaError(f"reading the PDF takes more than {seconds:g} seconds (page_timeout)")

    def _await_start(self, seconds: float) -> None:
        failure = "the process that renders PDFs did not start"
        self._deadline = time.monotonic() + seconds
        try:
            self._receive()
        except _OverTime:
            raise RuntimeError(f"{failure} in {seconds:g} seconds (page_timeout)") from None
        except (EOFError, OSError):
            raise RuntimeError(f"{failure} (exit code {self.kill()})") from None
        self._ready = True

    def _serve_blocks(self, data: memoryview) -> tuple[bytes, bytearray]:
        """Send the blocks of the file that the worker asks for, until it answers."""
        while True:
            kind, body = self._receive()
            if kind != pdf_worker.READ:
                return kind, body
            offset, length = pdf_worker.SPAN.unpack(body)
            self._send(pdf_worker.BLOCK, data[offset : offset + length])

    def _send(self, kind: bytes, body: bytes | memoryview) -> None:
        unsent = memoryview(pdf_worker.HEADER.pack(kind, len(body)) + body)
        while unsent:
            self._check_limits()
            with suppress(TimeoutError):
                count = self._socket.send(unsent)
                unsent = unsent[count:]

    def _receive(self) -> tuple[bytes, bytearray]:
        kind, length = pdf_worker.HEADER.unpack(self._read(pdf_worker.HEADER.size))
        return kind, self._read(length)

    def _read(self, length: int) -> bytearray:
        buffer = bytearray(length)
        unfilled = memoryview(buffer)
        while unfilled:
            self._check_limits()
            with suppress(TimeoutError):
                count = self._socket.recv_into(unfilled)
                if not count:
                    raise EOFError
                unfilled = unfilled[count:]
        return buffer

    def _check_limits(self) -> None:
        check_cancelled()
        now = time.monotonic()
        if now > self._deadline:
            raise _OverTime
        if now >= self._next_memory_check:
            self._next_memory_check = now + _WATCH_SECONDS
            if self._resident() > self._max_resident:
                raise _OverMemory


class PdfRenderer:
    """Runs PDFium in one process for each call under way, so call it from a `Pool`.

    A call's process is killed if its job is cancelled, if it passes the policy's `page_timeout`,
    or if it grows by over `memory` bytes, which raises `MediaTooLarge`. Otherwise it is kept for
    the next call, until `close`.
    """

    def __init__(self, policy: Policy = DEFAULT_POLICY) -> None:
        self._policy = policy
        self._lock = threading.Lock()  # Guards the next two.
        self._idle: list[_Process] = []
        self._closed = False

    def probe(self, data: bytes, *, memory: int = _MEMORY) -> NDArray[np.float32]:
        """Return each page's width and height in points, once it is cropped and turned.

        The pages are those of the page tree, whatever count the file states. Both sides are 0 for
        a page that is damaged.
        """
        sizes = self._run(data, {"work": "sizes", "arguments": [MAX_PAGES]}, memory)
        return np.frombuffer(bytes(sizes), np.float32).reshape(-1, 2)

    def render(
        self, data: bytes, index: int, size: tuple[int, int], *, memory: int = _MEMORY
    ) -> Image.Image:
        """Return the page as a viewer shows it, in RGB, drawn to fill `(width, height)`.

        A page whose text would be missing for want of a font raises `MediaError`.
        """
        check_pixels(*size, "page", self._policy)
        pixels = self._run(data, {"work": "render", "arguments": [index, *size]}, memory)
        return Image.frombytes("RGB", size, pixels, "raw", "BGRX")

    def text(self, data: bytes, index: int, *, memory: int = _MEMORY) -> str:
        """Return the first 65,536 characters of the page's text layer. A scan may have none."""
        job = {"work": "text", "arguments": [index, _MOST_CHARACTERS]}
        return self._run(data, dict(job), memory).decode()

    def close(self) -> None:
        """End the idle processes. The others end with their calls."""
        with self._lock:
            idle, self._idle, self._closed = self._idle, [], True
        for process in idle:
            process.kill()

    def _run(self, data: bytes, job: dict[str, object], memory: int) -> bytearray:
        process = self._take()
        kept = False
        try:
            kind, answer = process.ask(data, job, memory, self._policy.page_timeout)
            with self._lock:
                kept = not self._closed and process.reusable
                if kept:
                    self._idle.append(process)
        finally:
            if not kept:
                process.kill()
        if kind == pdf_worker.REFUSED:
            raise MediaError(answer.decode())
        return answer

    def _take(self) -> _Process:
        with self._lock:
            while self._idle:
                process = self._idle.pop()
                if process.reusable:
                    return process
                process.kill()  # Something else has ended it, which is no fault of this file's.
        return _Process()

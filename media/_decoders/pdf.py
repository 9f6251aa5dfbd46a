"""Measuring and rendering PDF pages in other processes, which can be killed.

PDFium is not thread-safe, and one page can take minutes, fill the memory or crash it. The processes
are plain subprocesses, because `multiprocessing` lets no daemon have children, and hypercorn's
workers are daemons.
"""

import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import Pipe

import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image

from media._decoders import pdf_worker
from media._errors import MediaError, MediaTooLarge
from media._policy import DEFAULT_POLICY, MAX_PAGES, Policy, check_pixels
from media._pool import check_cancelled

_WATCH_SECONDS = 0.01
_IDLE_BYTES = 64 * 2**20  # A process that keeps more after a job is replaced.
_MEMORY = 2**30
_MOST_CHARACTERS = 2**16


class _Process:
    """One thread uses it at a time."""

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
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

    @property
    def reusable(self) -> bool:
        return self._child.poll() is None and self._resident() <= _IDLE_BYTES

    def _resident(self) -> int:
        with suppress(psutil.NoSuchProcess):  # The pipe will say so.
            return int(self._child.memory_info().rss)
        return 0

    def kill(self) -> int:
        """Return its exit code, which is its own if it had ended already."""
        if self._child.poll() is None:
            self._child.kill()
        self._pipe.close()
        return self._child.wait() or 0

    def ask(
        self, data: bytes, job: dict[str, object], memory: int, seconds: float
    ) -> tuple[bytes, bytes]:
        """Return the kind of its answer, and the answer. If this raises, it must be killed."""
        try:
            while not self._ready:
                check_cancelled()
                if self._pipe.poll(_WATCH_SECONDS):
                    self._ready = self._pipe.recv_bytes() == pdf_worker.READY
            job = job | {"size": len(data), "memory": memory, "seconds": seconds}
            most = self._resident() + memory
            self._pipe.send_bytes(json.dumps(job).encode())
            if not (kind := self._feed(memoryview(data), most)):
                raise MediaTooLarge(f"reading the PDF takes more than {memory:,} bytes of memory")
            return kind, self._pipe.recv_bytes()
        except (EOFError, OSError):
            code = self.kill()
        if not self._ready:
            raise RuntimeError(f"the process that renders PDFs did not start (exit code {code})")
        if code == -signal.SIGALRM:
            raise MediaError(f"reading the PDF takes more than {seconds:g} seconds (page_timeout)")
        raise MediaError("the PDF is damaged: it crashed the renderer")

    def _feed(self, data: memoryview, most: int) -> bytes | None:
        """Give it blocks until it answers. None as soon as it holds over `most` bytes."""
        due = 0.0
        while True:
            check_cancelled()
            if time.monotonic() >= due:
                if self._resident() > most:
                    return None
                due = time.monotonic() + _WATCH_SECONDS
            if self._pipe.poll(_WATCH_SECONDS):
                message = self._pipe.recv_bytes(1 + pdf_worker.SPAN.size)
                if message[:1] != pdf_worker.READ:
                    return message
                offset, length = pdf_worker.SPAN.unpack(message[1:])
                self._pipe.send_bytes(data[offset : offset + length])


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

        Both are 0 for a page that is damaged.
        """
        sizes = self._run(data, {"work": "sizes", "arguments": [MAX_PAGES]}, memory)
        return np.frombuffer(sizes, np.float32).reshape(-1, 2)

    def render(
        self, data: bytes, index: int, size: tuple[int, int], *, memory: int = _MEMORY
    ) -> Image.Image:
        """Return the page as a viewer shows it, in RGB, drawn to fill `(width, height)`."""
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

    def _run(self, data: bytes, job: dict[str, object], memory: int) -> bytes:
        process, kept = self._take(), False
        try:
            kind, answer = process.ask(data, job, memory, self._policy.page_timeout)
            with self._lock:
                if kept := not self._closed and process.reusable:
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
                if (process := self._idle.pop()).reusable:
                    return process
                process.kill()  # Something else has ended it, which is no fault of this file's.
        return _Process()

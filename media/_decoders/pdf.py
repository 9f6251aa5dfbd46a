"""Measuring and rendering PDF pages in worker processes, which can be killed.

PDFium is not thread-safe, and one page can take minutes, fill the memory or crash it. This module
runs on worker threads, each of which waits for one process.
"""

import threading

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from media._decoders import pdf_worker
from media._decoders.pdf_layout import PdfLayout
from media._decoders.pdf_process import PdfProcess
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, MAX_PAGES, Policy, check_pixels

_DEFAULT_MEMORY = 2**30
_MAX_CHARACTERS = 2**16


class PdfRenderer:
    """A renderer that runs PDFium in one process for each call under way. Call it from a `Pool`.

    A call's process is killed if its job is cancelled, if it passes the policy's `page_timeout`,
    or if it grows by over `memory` bytes, which raises `MediaTooLarge`. Otherwise it is kept for
    the next call, until `close`.
    """

    def __init__(self, policy: Policy = DEFAULT_POLICY) -> None:
        self._policy = policy
        self._lock = threading.Lock()  # It guards `_idle` and `_closed`.
        self._idle: list[PdfProcess] = []
        self._closed = False

    def probe(self, data: bytes, *, memory: int = _DEFAULT_MEMORY) -> NDArray[np.float32]:
        """Return each page's width and height in points, once it is cropped and rotated.

        The pages are those of the page tree, whatever count the file states. Both sides are 0 for
        a page that is damaged.
        """
        sizes = self._run(data, "sizes", [MAX_PAGES], memory)
        return np.frombuffer(bytes(sizes), np.float32).reshape(-1, 2)

    def render(
        self, data: bytes, index: int, size: tuple[int, int], *, memory: int = _DEFAULT_MEMORY
    ) -> Image.Image:
        """Return the page as a viewer shows it, in RGB, drawn to fill `(width, height)`.

        A page whose text would be missing for want of a font raises `MediaError`.
        """
        width, height = size
        check_pixels(width, height, "page", self._policy)
        pixels = self._run(data, "render", [index, width, height], memory)
        return Image.frombytes("RGB", size, pixels, "raw", "BGRX")

    def text(self, data: bytes, index: int, *, memory: int = _DEFAULT_MEMORY) -> str:
        """Return the first 65,536 characters of the page's text layer. A scan may have none."""
        return self._run(data, "text", [index, _MAX_CHARACTERS], memory).decode()

    def layout(self, data: bytes, index: int, *, memory: int = _DEFAULT_MEMORY) -> PdfLayout:
        """Return the words of the page's text layer, its form fields and its links, with boxes."""
        return msgspec.msgpack.decode(self._run(data, "layout", [index], memory), type=PdfLayout)

    def close(self) -> None:
        """End the idle processes. The others end with their calls."""
        with self._lock:
            self._closed = True
            idle = self._idle
            self._idle = []
        for process in idle:
            process.kill()

    def _run(self, data: bytes, name: str, arguments: list[int], memory: int) -> bytearray:
        """Run one of `pdf_jobs.jobs` in a process, and then keep that process or kill it."""
        process = self._take_process()
        kept = False
        try:
            kind, answer = process.run_job(
                data, name, arguments, memory=memory, seconds=self._policy.page_timeout
            )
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

    def _take_process(self) -> PdfProcess:
        """Return an idle process, or start a new one."""
        with self._lock:
            while self._idle:
                process = self._idle.pop()
                if process.reusable:
                    return process
                process.kill()  # Something else has ended it, which is no fault of this file's.
        return PdfProcess()

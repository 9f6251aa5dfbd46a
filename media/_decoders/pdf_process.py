"""The parent's side of one PDF worker process. It runs on the thread that waits for the job.

The worker is a plain subprocess, because `multiprocessing` lets no daemon have children, and
hypercorn's workers are daemons. `pdf_worker` describes the messages.
"""

import json
import math
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from media._decoders import pdf_worker
from media._errors import MediaError, MediaTooLarge
from media._pool import check_cancelled

_POLL_SECONDS = 0.01
_MIN_START_SECONDS = 5.0  # A short `page_timeout` is meant for pages, and not for Python's start.
_EXIT_SECONDS = 1.0
_MAX_IDLE_BYTES = 76 * 2**20  # A process that keeps more after a job is replaced.


class _OverTime(Exception):
    """The worker has passed its deadline."""


class _OverMemory(Exception):
    """The worker has grown by more than its job's memory limit."""


class PdfProcess:
    """A worker process, which one thread uses at a time.

    No read or write blocks for longer than `_POLL_SECONDS`, so the deadline, the memory limit and
    cancellation hold whatever state the worker is in.
    """

    def __init__(self) -> None:
        self._socket, child_socket = socket.socketpair()
        self._socket.settimeout(_POLL_SECONDS)
        with child_socket:
            # It has its own session, so that Ctrl-C leaves it to the requests that are draining.
            self._child = psutil.Popen(
                [sys.executable, "-P", pdf_worker.__file__, str(child_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,
            )
        self._ready = False
        self._deadline = 0.0
        self._max_resident_bytes = math.inf
        self._next_memory_check = 0.0

    @property
    def reusable(self) -> bool:
        """Say whether the process is alive, and small enough to keep for another job."""
        return self._child.poll() is None and self._resident_bytes() <= _MAX_IDLE_BYTES

    def _resident_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):  # The socket will report that it has gone.
            return int(self._child.memory_info().rss)
        return 0

    def kill(self) -> int:
        """Kill the process and return its exit code, which is its own if it had ended already."""
        if self._child.poll() is None:
            self._child.kill()
        self._socket.close()
        with suppress(psutil.TimeoutExpired):  # A process that waits for a dead disk ends later.
            return self._child.wait(_EXIT_SECONDS) or 0
        return -signal.SIGKILL

    def run_job(
        self, data: bytes, name: str, arguments: list[int], *, memory: int, seconds: float
    ) -> tuple[bytes, bytearray]:
        """Run the job `name` on the PDF in `data`, and return the kind and body of the answer.

        If this raises, the caller must kill the process.
        """
        if not self._ready:
            self._await_start(max(seconds, _MIN_START_SECONDS))
        job = {
            "name": name,
            "arguments": arguments,
            "size": len(data),
            "memory": memory,
            "seconds": seconds,
        }
        self._deadline = time.monotonic() + seconds
        self._max_resident_bytes = self._resident_bytes() + memory
        self._next_memory_check = 0.0
        try:
            self._send(pdf_worker.JOB, json.dumps(job).encode())
            return self._serve_reads(memoryview(data))
        except _OverMemory:
            cause = f"reading the PDF takes more than {memory:,} bytes of memory"
            raise MediaTooLarge(cause) from None
        except _OverTime:
            pass
        except (EOFError, OSError):
            exit_code = self.kill()
            if exit_code != -signal.SIGALRM:  # The worker's own alarm also means a timeout.
                raise MediaError("the PDF is damaged: it crashed the renderer") from None
        raise MediaError(f"reading the PDF takes more than {seconds:g} seconds (page_timeout)")

    def _await_start(self, seconds: float) -> None:
        """Wait for the worker's first message. A failure is not the file's fault."""
        failure = "the process that renders PDFs did not start"
        self._deadline = time.monotonic() + seconds
        try:
            self._receive()
        except _OverTime:
            raise RuntimeError(f"{failure} in {seconds:g} seconds (page_timeout)") from None
        except (EOFError, OSError):
            exit_code = self.kill()
            raise RuntimeError(f"{failure} (exit code {exit_code})") from None
        self._ready = True

    def _serve_reads(self, data: memoryview) -> tuple[bytes, bytearray]:
        """Send the chunks of the file that the worker asks for, and return its answer."""
        while True:
            kind, body = self._receive()
            if kind != pdf_worker.READ:
                return kind, body
            offset, length = pdf_worker.SPAN.unpack(body)
            self._send(pdf_worker.CHUNK, data[offset : offset + length])

    def _send(self, kind: bytes, body: bytes | memoryview) -> None:
        unsent = memoryview(pdf_worker.HEADER.pack(kind, len(body)) + body)
        while unsent:
            self._check_limits()
            with suppress(TimeoutError):
                num_sent = self._socket.send(unsent)
                unsent = unsent[num_sent:]

    def _receive(self) -> tuple[bytes, bytearray]:
        kind, length = pdf_worker.HEADER.unpack(self._read(pdf_worker.HEADER.size))
        return kind, self._read(length)

    def _read(self, length: int) -> bytearray:
        buffer = bytearray(length)
        unfilled = memoryview(buffer)
        while unfilled:
            self._check_limits()
            with suppress(TimeoutError):
                num_received = self._socket.recv_into(unfilled)
                if num_received == 0:
                    raise EOFError
                unfilled = unfilled[num_received:]
        return buffer

    def _check_limits(self) -> None:
        """Raise if the job was cancelled, has passed its deadline or uses too much memory."""
        check_cancelled()
        now = time.monotonic()
        if now > self._deadline:
            raise _OverTime
        if now >= self._next_memory_check:
            self._next_memory_check = now + _POLL_SECONDS
            if self._resident_bytes() > self._max_resident_bytes:
                raise _OverMemory

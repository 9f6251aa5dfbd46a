"""The process in which PDFium runs. It is a script, as importing `media` would slow each start.

It keeps nothing between jobs, and asks for a file's blocks as it reads them, so one page of a
large scan costs no copy of the whole. A message is a `HEADER` and then a body.
"""

import importlib.util
import io
import json
import os
import resource
import signal
import socket
import struct
import sys
import threading
import time
import warnings
from typing import Any

READY, READ, DONE, REFUSED = b"W", b"R", b"D", b"E"  # The worker's messages.
JOB, BLOCK = b"J", b"B"  # The parent's messages.
HEADER = struct.Struct("<cQ")  # The kind of a message, and the length of its body.
SPAN = struct.Struct("<QI")  # The offset and the length of a READ.
_MAX_READ = 2**20
_BLOCK_BYTES = 2**15
# The parent enforces the cap, as PDFium leaves out a picture that it fails to allocate, without a
# word. This much above the cap, the system does: the parent may be gone.
_BACKSTOP = 4 * 2**30


class _Parent:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._incoming = self._socket.makefile("rb")

    def send(self, kind: bytes, body: Any = b"") -> None:
        self._socket.sendall(HEADER.pack(kind, len(body)))
        self._socket.sendall(body)

    def receive(self) -> bytes:
        _, length = HEADER.unpack(self._read(HEADER.size))
        return self._read(length)

    def _read(self, length: int) -> bytes:
        data = self._incoming.read(length)
        if len(data) < length:
            os._exit(0)  # The parent has gone, and an exception could not pass through PDFium.
        return data


class _ParentsFile(io.RawIOBase):
    def __init__(self, parent: _Parent, size: int) -> None:
        self._parent = parent
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        self._parent.send(READ, SPAN.pack(self._position, min(len(buffer), _MAX_READ)))
        block = self._parent.receive()
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)


def _set_limits(memory: int, seconds: float) -> None:
    """Set the limits that end a job if the parent, which enforces them too, is stopped."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = memory + _BACKSTOP
    if hard >= 0:
        soft = min(soft, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    signal.setitimer(signal.ITIMER_REAL, seconds)


def _answer(parent: _Parent, job: dict[str, Any]) -> None:
    from media._decoders.pdf_jobs import jobs
    from media._errors import MediaError

    _set_limits(job["memory"], job["seconds"])
    file = io.BufferedReader(_ParentsFile(parent, job["size"]), _BLOCK_BYTES)
    try:
        result = getattr(jobs, job["work"])(file, *job["arguments"])
        kind = DONE
    except MediaError as refusal:
        result = str(refusal).encode()
        kind = REFUSED
    signal.setitimer(signal.ITIMER_REAL, 0)
    parent.send(kind, result)


def _end_with(parent: int) -> None:
    """While PDFium draws, nothing reads the socket, so nothing would see the parent close it."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _import_jobs() -> None:
    """Import them from beside this file, and skip `media/__init__.py`, which imports everything."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("media", os.path.join(package, "__init__.py"))
    assert spec is not None
    sys.modules["media"] = importlib.util.module_from_spec(spec)
    importlib.import_module("media._decoders.pdf_jobs.jobs")


def _serve(parent: _Parent) -> None:
    warnings.simplefilter("ignore")  # A faulty file must not fill the server's log.
    _import_jobs()
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent.send(READY)
    while True:
        _answer(parent, json.loads(parent.receive()))


if __name__ == "__main__":
    try:
        _serve(_Parent(int(sys.argv[1])))
    except ConnectionError:  # The parent has gone.
        os._exit(0)

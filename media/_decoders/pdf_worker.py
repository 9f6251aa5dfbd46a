"""The main program of the worker process in which PDFium runs.

It is a script, as importing `media` would slow each start. It keeps nothing between jobs, and asks
for chunks of a file as it reads them, so one page of a large scan costs no copy of the whole.

A message is a `HEADER` and then a body. The worker sends READY once. For each JOB that the parent
sends, it sends any number of READs, each answered by a CHUNK, and then DONE or REFUSED.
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

# The worker sends these kinds of message.
READY = b"W"
READ = b"R"
DONE = b"D"
REFUSED = b"E"

# The parent sends these.
JOB = b"J"
CHUNK = b"B"

HEADER = struct.Struct("<cQ")  # It holds the kind of a message, and the length of its body.
SPAN = struct.Struct("<QI")  # It holds the offset and the length of a READ.
_MAX_READ_BYTES = 2**20
_BUFFER_BYTES = 2**15
# The parent enforces the memory limit, as PDFium silently leaves out an image that it fails to
# allocate. In case the parent is gone, the system enforces a limit that is this much higher.
_BACKSTOP_BYTES = 4 * 2**30


class _ParentConnection:
    """The worker's end of the socket. The process exits when the parent closes the other end."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._incoming = self._socket.makefile("rb")

    def send(self, kind: bytes, body: Any = b"") -> None:
        self._socket.sendall(HEADER.pack(kind, len(body)))
        self._socket.sendall(body)

    def receive(self) -> bytes:
        """Return the body of the next message. Its kind follows from the order of the messages."""
        _, length = HEADER.unpack(self._read(HEADER.size))
        return self._read(length)

    def _read(self, length: int) -> bytes:
        data = self._incoming.read(length)
        if len(data) < length:
            os._exit(0)  # The parent has gone, and an exception could not pass through PDFium.
        return data


class _RemoteFile(io.RawIOBase):
    """The PDF that the parent holds, as a file whose reads go over the socket."""

    def __init__(self, parent: _ParentConnection, size: int) -> None:
        self._parent = parent
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._size
        self._position = max(0, offset)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        self._parent.send(READ, SPAN.pack(self._position, min(len(buffer), _MAX_READ_BYTES)))
        chunk = self._parent.receive()
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)


def _set_limits(memory: int, seconds: float) -> None:
    """Set the limits that end a job if the parent, which enforces them too, is stopped."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = memory + _BACKSTOP_BYTES
    if hard >= 0:
        soft = min(soft, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    signal.setitimer(signal.ITIMER_REAL, seconds)


def _run_job(parent: _ParentConnection, job: dict[str, Any]) -> None:
    """Call the function of `pdf_jobs.jobs` that `job` names, and send its result or its refusal."""
    from media._decoders.pdf_jobs import jobs
    from media._errors import MediaError

    _set_limits(job["memory"], job["seconds"])
    file = io.BufferedReader(_RemoteFile(parent, job["size"]), _BUFFER_BYTES)
    try:
        result = getattr(jobs, job["name"])(file, *job["arguments"])
        kind = DONE
    except MediaError as refusal:
        result = str(refusal).encode()
        kind = REFUSED
    signal.setitimer(signal.ITIMER_REAL, 0)
    parent.send(kind, result)


def _exit_with_parent(parent_pid: int) -> None:
    """Exit once the parent has. While PDFium draws, nothing reads the socket to see it close."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(0)


def _import_jobs() -> None:
    """Import the jobs from beside this file. Skip `media/__init__.py`, which imports everything."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("media", os.path.join(package, "__init__.py"))
    assert spec is not None
    sys.modules["media"] = importlib.util.module_from_spec(spec)
    importlib.import_module("media._decoders.pdf_jobs.jobs")


def _serve(parent: _ParentConnection) -> None:
    """Prepare the process, and then run the parent's jobs for as long as it sends them."""
    warnings.simplefilter("ignore")  # A faulty file must not fill the server's log.
    _import_jobs()
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    # The alarm of a job's time limit must kill the process, whatever settings it inherited.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent.send(READY)
    while True:
        _run_job(parent, json.loads(parent.receive()))


if __name__ == "__main__":
    try:
        _serve(_ParentConnection(int(sys.argv[1])))
    except ConnectionError:  # The parent has gone.
        os._exit(0)

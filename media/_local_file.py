"""A local file that decoders read by seeking, so that it is never in memory whole.

A `LocalFile` holds no descriptor. Each job opens the file for itself, on its worker thread, so a
cancellation between two jobs leaks nothing.
"""

import io
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from media._errors import MediaError
from media._pool import JobCancelled, check_cancelled

_HEAD_BYTES = 2048  # This is enough to tell any format.
# FFmpeg reads a packet in one piece, so this bounds what a damaged size makes it hold.
_MAX_READ_BYTES = 256 * 2**20
# The coarsest file systems keep times to two seconds, and a write within one step leaves no trace.
_SETTLE_NANOSECONDS = 2_100_000_000


class LocalFile:
    """A regular file, as it was when `Loader.open` looked at it.

    `size` is its length then, and `head` its first bytes. `fingerprint` takes the place of a hash
    of its content in a cache key: two files with equal fingerprints have equal content.
    """

    def __init__(self, open_descriptor: Callable[[], AbstractContextManager[int]]) -> None:
        self._open_descriptor = open_descriptor
        with open_descriptor() as descriptor:
            self._status = os.fstat(descriptor)
            self.head = os.pread(descriptor, _HEAD_BYTES, 0)
        self.size = self._status.st_size
        self.fingerprint = _fingerprint(self._status)

    @contextmanager
    def reader(self) -> Iterator[io.RawIOBase]:
        """Yield the file's first `size` bytes as a seekable stream. Raise if they have changed."""
        with self._open_descriptor() as descriptor:
            self._check_unchanged(descriptor)
            reader = _Reader(descriptor, self.size)
            try:
                yield reader
            finally:
                # Either of these is the true cause of whatever the decoder made of its input.
                if reader.error is not None:
                    raise reader.error
                self._check_unchanged(descriptor)

    def _check_unchanged(self, descriptor: int) -> None:
        """Refuse a file that was replaced or rewritten. A recording in progress may grow."""
        before = self._status
        now = os.fstat(descriptor)
        is_untouched = now.st_size == before.st_size and now.st_mtime_ns == before.st_mtime_ns
        has_grown = now.st_size > before.st_size
        if not os.path.samestat(before, now) or not (is_untouched or has_grown):
            raise MediaError("the file changed while it was being read")


def _fingerprint(status: os.stat_result) -> str:
    """Return a name for this version of the file, from its inode, its size and its times.

    A program can set the modification time back, but not the change time. A file that has only just
    changed could change again at the same time by the file system's clock, so it gets a name that
    matches no other.
    """
    if time.time_ns() - status.st_ctime_ns < _SETTLE_NANOSECONDS:
        return secrets.token_hex(16)
    fields = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return ":".join(map(str, fields))


class _Reader(io.RawIOBase):
    """A stream for FFmpeg to call, which ends early on a cancellation or a failed read.

    An exception cannot pass through FFmpeg, so it is kept in `error` until FFmpeg has returned.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        self.error: BaseException | None = None
        self._descriptor = descriptor
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = origins[whence] + offset
        if not 0 <= position < 2**63:
            return -1
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        remaining = self._size - self._position
        if size < 0 or size > remaining:
            size = remaining
        if size <= 0 or self.error is not None:
            return b""
        if size > _MAX_READ_BYTES:
            self.error = MediaError(f"the file has a packet of over {_MAX_READ_BYTES:,} bytes")
            return b""
        try:
            check_cancelled()
            chunk = os.pread(self._descriptor, size, self._position)
        except (JobCancelled, OSError) as error:
            self.error = error
            return b""
        self._position += len(chunk)
        return chunk


def head_of(data: bytes | LocalFile) -> bytes:
    """Return bytes that start as the file does, from which its format can be told."""
    return data.head if isinstance(data, LocalFile) else data


def size_of(data: bytes | LocalFile) -> int:
    """Return the file's length in bytes."""
    return data.size if isinstance(data, LocalFile) else len(data)

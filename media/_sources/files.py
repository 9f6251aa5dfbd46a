"""Reading local files, which runs on a worker thread.

A `Path` comes from the program itself, and may name any file. A string is confined to the
policy's `allowed_local_media_path`.
"""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from media._errors import MediaError
from media._local_file import LocalFile
from media._policy import Policy, check_bytes
from media._pool import check_cancelled

_CHUNK_SIZE = 2**20
_MAX_PATH_LENGTH = 4096
# With O_NONBLOCK, opening a FIFO does not wait for a writer.
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


def file_size(source: str | Path, policy: Policy) -> int:
    """Return the size of a file that the policy lets us read."""
    with _open(source, policy) as descriptor:
        size = os.fstat(descriptor).st_size
    check_bytes(size, "file", policy)
    return size


def open_file(source: str | Path, policy: Policy) -> LocalFile:
    """Return a file of any size that the policy lets us read. Each use checks the policy again."""
    return LocalFile(partial(_open, source, policy))


def read_file(source: str | Path, size: int, policy: Policy) -> bytes:
    """Return the file's first `size` bytes, so that a growing file cannot pass the limit."""
    data = io.BytesIO()
    with _open(source, policy) as descriptor:
        while chunk := os.read(descriptor, min(_CHUNK_SIZE, size - data.tell())):
            check_cancelled()
            data.write(chunk)
    return data.getvalue()


@contextmanager
def _open(source: str | Path, policy: Policy) -> Iterator[int]:
    """Yield the descriptor of a regular file, and report a failure to read it as a MediaError."""
    folder = policy.allowed_local_media_path
    if isinstance(source, str) and not folder:
        raise MediaError(
            "expected a data: URI or an http(s) URL; local files are refused "
            "unless allowed_local_media_path is set"
        )
    try:
        if isinstance(source, str):
            real_folder = Path(os.path.realpath(str(folder)))
            descriptor = _open_inside(real_folder, _to_path(source))
        else:
            descriptor = os.open(source, _READ_FLAGS)
    except (OSError, ValueError, RecursionError) as error:
        raise _unreadable(source, error) from None
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise _unreadable(source, None)
        yield descriptor
    except OSError as error:
        raise _unreadable(source, error) from None
    finally:
        os.close(descriptor)


def _unreadable(source: str | Path, error: Exception | None) -> MediaError:
    """Build the error for a file that cannot be opened or read."""
    if isinstance(source, str):
        # Every cause has the same message, which must not reveal which files exist.
        return MediaError("the path is not a readable file inside allowed_local_media_path")
    reason = error.strerror if isinstance(error, OSError) else "not a regular file"
    return MediaError(f"cannot read the file: {reason}")


def _to_path(source: str) -> str:
    """Return the path that `source` names, which is a plain path or a file: URL."""
    if len(source) > _MAX_PATH_LENGTH:
        raise ValueError("path too long")
    if source[:5].lower() != "file:":
        return source
    url = urlsplit(source)
    if url.netloc.lower() not in ("", "localhost"):
        raise ValueError("file on another host")
    return unquote(url.path, errors="surrogateescape")


def _open_inside(folder: Path, path: str) -> int:
    """Open `path` and return its descriptor. Raise ValueError if it leads out of `folder`."""
    names = Path(os.path.realpath(path)).relative_to(folder).parts
    # A resolved path has no links. Refusing them at each step defeats one swapped in since.
    descriptor = os.open(folder, _READ_FLAGS)
    for name in names:
        parent = descriptor
        try:
            descriptor = os.open(name, _READ_FLAGS | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor

"""Local files: a program's own `Path`, or a string confined to the allowed folder."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from media._errors import MediaError
from media._policy import Policy, check_bytes
from media._pool import check_cancelled

_BLOCK = 2**20
_MAX_PATH = 4096
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY  # Opening a FIFO must not wait for a writer.


def file_size(source: str | Path, policy: Policy) -> int:
    """Return the size of a file that the policy lets us read."""
    with _open(source, policy) as descriptor:
        size = os.fstat(descriptor).st_size
    check_bytes(size, "file", policy)
    return size


def read_file(source: str | Path, size: int, policy: Policy) -> bytes:
    """Return the file's first `size` bytes, so that a growing file cannot pass the limit."""
    data = io.BytesIO()
    with _open(source, policy) as descriptor:
        while block := os.read(descriptor, min(_BLOCK, size - data.tell())):
            check_cancelled()
            data.write(block)
    return data.getvalue()


@contextmanager
def _open(source: str | Path, policy: Policy) -> Iterator[int]:
    folder = policy.allowed_local_media_path
    if isinstance(source, str) and not folder:
        raise MediaError(
            "expected a data: URI or an http(s) URL; local files are refused "
            "unless allowed_local_media_path is set"
        )
    try:
        if isinstance(source, str):
            descriptor = _open_inside(Path(os.path.realpath(str(folder))), _path_in(source))
        else:
            descriptor = os.open(source, _READ)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise ValueError("not a regular file")
            yield descriptor
        finally:
            os.close(descriptor)
    except (OSError, ValueError, RecursionError) as error:
        if isinstance(source, str):
            # One message for every cause: it must not tell the caller which files exist.
            raise MediaError(
                "the path is not a readable file inside allowed_local_media_path"
            ) from None
        reason = error.strerror if isinstance(error, OSError) else "not a regular file"
        raise MediaError(f"cannot read the file: {reason}") from error


def _path_in(source: str) -> str:
    if len(source) > _MAX_PATH:
        raise ValueError("path too long")
    if source[:5].lower() != "file:":
        return source
    url = urlsplit(source)
    if url.netloc.lower() not in ("", "localhost"):
        raise ValueError("file on another host")
    return unquote(url.path, errors="surrogateescape")


def _open_inside(folder: Path, path: str) -> int:
    names = Path(os.path.realpath(path)).relative_to(folder).parts
    # A resolved path has no links. Refusing them at each step defeats one swapped in since.
    descriptor = os.open(folder, _READ)
    for name in names:
        parent = descriptor
        try:
            descriptor = os.open(name, _READ | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor

"""Keeps one tenant's uploaded files in a folder, within a quota. Its methods that write block.

A file is two entries: `ID` has its bytes, and `ID.json` its record. The record is written last and
removed first, so bytes without one are what a crash has left, and are removed at the next start.
"""

import errno
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import msgspec

import media
from engine import EngineError, InvalidRequestError, TooLargeError
from frontends._server.errors import DiskFullError

_MAX_FILES = 100_000
_HEAD_BYTES = 2048
_PREFIX = "file-"
_FILE_ID = re.compile(f"{_PREFIX}[0-9a-f]{{32}}")


class StoredFile(msgspec.Struct, frozen=True, kw_only=True):
    """The record of a file. It is saved as JSON, so its fields must keep their meaning."""

    id: str
    filename: str
    media_type: str
    num_bytes: int
    purpose: str
    created_at: float
    expires_at: float | None = None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


class FileStore:
    """Holds the records of the files in `folder`. Any thread may use it."""

    def __init__(self, folder: Path, quota: int) -> None:
        self.quota = quota
        self._folder = folder
        self._lock = threading.Lock()
        folder.mkdir(mode=0o700, exist_ok=True)
        records = [
            msgspec.json.decode(path.read_bytes(), type=StoredFile)
            for path in folder.glob(f"{_PREFIX}*.json")
        ]
        records.sort(key=lambda record: record.created_at)
        self._files = {record.id: record for record in records}
        self._num_bytes = sum(record.num_bytes for record in records)
        for path in folder.glob(f"{_PREFIX}*"):
            if path.name.removesuffix(".json") not in self._files:
                path.unlink()

    def get(self, file_id: str) -> StoredFile | None:
        """Return the file's record, unless there is no such file or it has expired."""
        record = self._files.get(file_id)
        return None if record is None or record.has_expired else record

    def all(self) -> list[StoredFile]:
        """Return the records from the oldest on."""
        with self._lock:
            return [record for record in self._files.values() if not record.has_expired]

    def path(self, record: StoredFile | None) -> Path:
        """Return where a file's bytes are. For None, that is a path at which there is nothing."""
        return _path_of(record, self._folder)

    def remove(self, record: StoredFile) -> None:
        """Remove a file, and give its bytes back to the quota."""
        with self._lock:
            if self._files.pop(record.id, None) is None:
                return
            self._num_bytes -= record.num_bytes
        self.path(record).with_suffix(".json").unlink(missing_ok=True)
        self.path(record).unlink(missing_ok=True)

    def remove_expired(self) -> None:
        """Remove the files that have reached the age which their uploads gave."""
        with self._lock:
            expired = [record for record in self._files.values() if record.has_expired]
        for record in expired:
            self.remove(record)

    def check_fits(self, num_bytes: int) -> None:
        """Raise if so many more bytes, or one more file, would pass the quota."""
        if self._num_bytes + num_bytes > self.quota:
            raise TooLargeError(
                f"a key's files may take {self.quota:,} bytes (file_store_bytes), of which "
                f"{self._num_bytes:,} are taken; delete some",
                "file",
            )
        if len(self._files) >= _MAX_FILES:
            raise TooLargeError(f"a key may have {_MAX_FILES:,} files; delete some", "file")

    def new_upload(self) -> "Upload":
        """Return an empty upload, which its caller must close. The ids of uploads sort by age."""
        file_id = f"{_PREFIX}{time.time_ns():016x}{secrets.token_hex(8)}"
        return Upload(self, self._folder / file_id)

    def charge(self, num_bytes: int) -> None:
        """Count an upload's bytes against the quota, or give them back if they are negative."""
        with self._lock:
            if num_bytes > 0:
                self.check_fits(num_bytes)
            self._num_bytes += num_bytes

    def add(self, record: StoredFile) -> None:
        """Make a finished upload's file known. Its bytes have been charged."""
        with self._lock:
            self._files[record.id] = record


class SharedFiles:
    """Reads the files of a `FileStore` in another process, as a replica reads its parent's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, file_id: str) -> StoredFile | None:
        """Return the file's record, unless there is no such file or it has expired."""
        if not _FILE_ID.fullmatch(file_id):
            return None
        try:
            text = (self._folder / f"{file_id}.json").read_bytes()
        except FileNotFoundError:
            return None
        record = msgspec.json.decode(text, type=StoredFile)
        return None if record.has_expired else record

    def path(self, record: StoredFile | None) -> Path:
        """Return where a file's bytes are. For None, that is a path at which there is nothing."""
        return _path_of(record, self._folder)

    def remove_expired(self) -> None:
        """Do nothing, as the store's own process removes them."""


def _path_of(record: StoredFile | None, folder: Path) -> Path:
    return folder / (record.id if record else "deleted")


class Upload:
    """A file that is being written. Closing it before `commit` leaves nothing behind."""

    def __init__(self, store: FileStore, path: Path) -> None:
        self._store = store
        self._path = path
        self._head = b""
        self._num_bytes = 0
        self._is_committed = False

    def write(self, data: bytes) -> None:
        """Append bytes. A file that no decoder could read is refused as soon as that shows."""
        if len(self._head) < _HEAD_BYTES:
            self._head += data[:_HEAD_BYTES]
            if len(self._head) >= _HEAD_BYTES:
                self._media_type()
        self._store.charge(len(data))
        self._num_bytes += len(data)
        with _reporting_disk_errors(), self._path.open("ab") as file:
            file.write(data)

    def commit(self, filename: str, purpose: str, seconds: int | None) -> StoredFile:
        """Write the record, once the bytes are safely on the disk."""
        now = time.time()
        media_type = self._media_type()
        if media_type == "video/*" and self._has_only_audio():
            media_type = "audio/*"
        record = StoredFile(
            id=self._path.name,
            filename=filename,
            media_type=media_type,
            num_bytes=self._num_bytes,
            purpose=purpose,
            created_at=now,
            expires_at=None if seconds is None else now + seconds,
        )
        draft = self._path.with_suffix(".draft")
        with _reporting_disk_errors():
            draft.write_bytes(msgspec.json.encode(record))
            for path in (self._path, draft):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            draft.rename(self._path.with_suffix(".json"))
        self._store.add(record)
        self._is_committed = True
        return record

    def close(self) -> None:
        """Remove what was written, unless it has been committed."""
        if self._is_committed:
            return
        self._store.charge(-self._num_bytes)
        for path in (self._path, self._path.with_suffix(".draft")):
            with suppress(OSError):
                path.unlink()

    def _has_only_audio(self) -> bool:
        """Look at the file's tracks, which the first bytes of an MP4 or a WebM do not name."""
        with _reporting_disk_errors(), self._path.open("rb") as file:
            local_file = media.LocalFile(lambda: nullcontext(file.fileno()))
            return media.has_only_audio(local_file)

    def _media_type(self) -> str:
        try:
            return media.stored_type(self._head)
        except media.MediaError as error:
            raise InvalidRequestError(str(error), "file") from None


@contextmanager
def _reporting_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"the server cannot store the file: {error.strerror}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(message) from None
        raise EngineError(message) from None

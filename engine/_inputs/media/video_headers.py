"""Probes video files, and remembers the headers of local ones. Media workers share it."""

import threading

from cachetools import LRUCache

import media

VideoFile = bytes | media.LocalFile

_CAPACITY_BYTES = 32 << 20  # The header of a two-hour video takes about 2 MB.


class VideoHeaders:
    """Spares a second pass over a local file, which in some formats reads all of it."""

    def __init__(self, policy: media.Policy) -> None:
        self._policy = policy
        self._lock = threading.Lock()
        self._headers = LRUCache[tuple[str | None, str], media.VideoHeader](
            _CAPACITY_BYTES, getsizeof=_num_bytes
        )

    def probe(self, file: VideoFile, salt: str | None) -> media.VideoHeader:
        """Return the file's header. Requests with different salts share no entry."""
        if isinstance(file, bytes):
            return media.probe_video(file, policy=self._policy)
        cache_key = (salt, file.fingerprint)
        with self._lock:
            header = self._headers.get(cache_key)
        if header is None:
            header = media.probe_video(file, policy=self._policy)
            if _num_bytes(header) <= _CAPACITY_BYTES:
                with self._lock:
                    self._headers[cache_key] = header
        return header


def file_identity(file: VideoFile) -> object:
    """Return what is hashed to identify the file's content. A local file is not read for it."""
    if isinstance(file, media.LocalFile):
        return ("local file", file.fingerprint)
    return file


def _num_bytes(header: media.VideoHeader) -> int:
    return header.stamps.nbytes + header.key_stamps.nbytes + 1000

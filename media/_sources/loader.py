"""The loader, which turns any source into its bytes. It runs on the event loop."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from media._decoders.animation import is_webp
from media._errors import MediaError
from media._local_file import LocalFile
from media._policy import Policy, check_bytes
from media._pool import Pool
from media._sources.data_uri import MAX_HEADER_LENGTH, decode_data_uri
from media._sources.files import file_size, open_file, read_file

if TYPE_CHECKING:
    from media._sources.download import Downloader

# Each repetition is bounded, because this runs on the loop against strings of many megabytes.
_SCHEME = re.compile(r"\s{0,64}(?:(data|file|https?):|([a-z][a-z0-9+.-]{0,31})://)", re.I | re.A)
_MAX_URL_LENGTH = 65536
# A file up to this size is quick to read and hash, and then shares cache entries with its copies.
_MAX_LOADED_VIDEO_BYTES = 4 * 2**20


class Loader:
    """A reader of sources under a policy.

    It reads files in the `io` pool, decodes data URIs in the `cpu` pool, and downloads on the loop.
    """

    def __init__(self, policy: Policy, io: Pool, cpu: Pool) -> None:
        self._policy = policy
        self._io = io
        self._cpu = cpu
        self._downloader: Downloader | None = None
        self._downloader_lock = anyio.Lock()

    async def read(
        self, source: str | bytes | Path, charge: Callable[[int], None] | None = None
    ) -> bytes:
        """Return the bytes of a data URI, an http(s) or file URL, a path, or bytes.

        `charge(n)` is called on the loop before `n` more bytes are kept.
        What it raises stops the read and passes through unchanged.
        """
        charge = charge or (lambda n: None)
        if isinstance(source, bytes):
            check_bytes(len(source), "media", self._policy)
            return source
        if isinstance(source, Path):
            return await self._read_file(source, charge)
        if not isinstance(source, str):
            raise MediaError(f"expected a URL, a path or bytes, not {type(source).__name__}")
        scheme = _scheme_of(source)
        if scheme == "data":
            return await self._read_data_uri(source, charge)
        if scheme == "file":
            return await self._read_file(source, charge)
        if scheme in ("http", "https"):
            return await self._download(source, charge)
        raise MediaError(f"{scheme}:// URLs are not supported; use http(s), data: or file:")

    async def open(
        self, source: str | bytes | Path, charge: Callable[[int], None] | None = None
    ) -> bytes | LocalFile:
        """Return a video as `read` does, but leave a large local file on disk.

        The functions for video and audio read a `LocalFile` by seeking. It takes no memory, so it
        is not charged, and `max_media_bytes` does not apply to it.
        """
        if isinstance(source, Path) or (isinstance(source, str) and _scheme_of(source) == "file"):
            file = await self._io.run(open_file, source, self._policy)
            is_large = file.size > min(_MAX_LOADED_VIDEO_BYTES, self._policy.max_media_bytes)
            if is_large and not is_webp(file.head):  # Pillow needs all of an animation in memory.
                return file
        return await self.read(source, charge)

    async def _read_data_uri(self, uri: str, charge: Callable[[int], None]) -> bytes:
        is_base64 = "base64" in uri[:MAX_HEADER_LENGTH].lower()
        estimated_size = len(uri) * 3 // 4 if is_base64 else len(uri)
        charge(min(estimated_size, self._policy.max_media_bytes))
        return await self._cpu.run(decode_data_uri, uri, self._policy)

    async def _read_file(self, source: str | Path, charge: Callable[[int], None]) -> bytes:
        # Each job opens the file for itself, so a cancellation between them leaks nothing.
        size = await self._io.run(file_size, source, self._policy)
        charge(size)
        return await self._io.run(read_file, source, size, self._policy)

    async def _download(self, url: str, charge: Callable[[int], None]) -> bytes:
        if len(url) > _MAX_URL_LENGTH:
            raise MediaError(f"the URL is longer than {_MAX_URL_LENGTH:,} characters")
        async with self._downloader_lock:
            if self._downloader is None:
                self._downloader = await self._io.run(_start_downloader, self._policy)
        return await self._downloader.fetch(url, charge)


def _scheme_of(source: str) -> str:
    """Return the source's scheme in lower case. A string without one is a file's path."""
    match = _SCHEME.match(source)
    if match is None:
        return "file"
    known_scheme, other_scheme = match.groups()
    return (known_scheme or other_scheme).lower()


def _start_downloader(policy: Policy) -> "Downloader":
    """Import and create the downloader. Both steps block, so this runs on a worker thread."""
    from media._sources.download import Downloader

    return Downloader(policy)

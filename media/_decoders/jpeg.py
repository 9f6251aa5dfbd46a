"""Pillow's JPEG reader, made to accept a file that lacks only its end marker.

It runs on a worker thread.
"""

import struct
import zlib
from collections import deque
from typing import IO, Any, cast

from PIL import Image, JpegImagePlugin

from media._decoders.bands import bands

_END_MARKER = b"\xff\xd9"
_START_OF_FRAME = frozenset(
    bytes([marker & 0xFF])
    for marker, (_, _, handler) in JpegImagePlugin.MARKER.items()
    if handler is JpegImagePlugin.SOF
)
_START_OF_SCAN = b"\xff\xda"
_NOISE = bytes(step * 151 % 255 for step in range(1, 64))
_RESTART_MARKERS = [bytes([0xFF, 0xD0 + number % 8]) for number in range(9)]
# The filler has arbitrary data at its start and after whichever restart marker is due. A finished
# scan passes over it all. It starts with ones, as libjpeg takes missing bits for zeros.
_FILLER = b"\xff\0" + b"".join(_NOISE + marker for marker in _RESTART_MARKERS)


class _HeaderReader:
    """Reads a JPEG's header for Pillow, and keeps the image's `size` from it.

    Pillow's limit on pixels is global, and refuses a phone's 200 MP photo. It takes no account of
    decoding at a reduced scale, which `open_image` does when it checks the true size.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.size: tuple[int, int] | None = None
        self._file = file
        self._last_reads = deque([b"", b""], maxlen=2)

    def read(self, count: int) -> bytes:
        """Return the next bytes. Pillow reads a marker's byte, a length, and then the segment."""
        data = self._file.read(count)
        marker, length = self._last_reads
        self._last_reads.append(data)
        if marker not in _START_OF_FRAME or len(length) != 2 or len(data) < 5:
            return data
        precision, height, width = struct.unpack_from(">BHH", data)
        self.size = (width, height)
        return struct.pack(">BHH", precision, min(height, 1), min(width, 1)) + data[5:]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class JpegFile(JpegImagePlugin.JpegImageFile):
    """A reader of a JPEG or of an MPO's first image, which appends `ending` to the file."""

    def __init__(self, file: IO[bytes], ending: bytes = _END_MARKER) -> None:
        header = _HeaderReader(file)
        super().__init__(cast(IO[bytes], header))
        self.fp = file
        if header.size is not None:
            self._size = header.size
        if self.tile and self.tile[0].extents:  # Before Pillow 13, the tile repeats the size.
            self.tile = [self.tile[0]._replace(extents=(0, 0, *self.size))]
        self._file = file
        self._ending = ending
        # The header ends with that of the first scan, whose length gives its number of colours.
        file.seek(max(0, file.tell() - 8 - 2 * self.layers))
        self.has_many_scans = "progressive" in self.info or file.read(2) != _START_OF_SCAN

    def load_read(self, read_bytes: int) -> bytes:
        """Return Pillow's next chunk of the file. After the last one, return the ending once."""
        chunk = self._file.read(read_bytes)
        if chunk:
            return chunk
        ending = self._ending
        self._ending = b""
        return ending

    def draft_as(self, other: "JpegFile") -> None:
        """Decode at the same reduced scale as `other`."""
        self._size = other.size
        self.decoderconfig = other.decoderconfig

    def load_whole(self) -> None:
        """Load the image, and fail if any of it is missing.

        Given an early end marker, libjpeg makes up the rest in silence. But only an image that
        is unfinished changes when more data comes before the marker.
        """
        self.load()
        if self._ending:  # The decoder finished without it, so the file is complete.
            return
        before = _checksum(self)
        self._file.seek(0)
        with_filler = JpegFile(self._file, _FILLER + _END_MARKER)
        with_filler.draft_as(self)
        with_filler.tile = [with_filler.tile[0]._replace(extents=(0, 0, *self.size))]
        with_filler.im = self.im  # Decoding over the first result needs no more memory.
        with_filler.load()
        if _checksum(with_filler) != before:
            raise OSError("the last scan is unfinished")


def _checksum(image: Image.Image) -> list[int]:
    """Return the CRC of each band of the image."""
    boxes = ((0, top, image.width, bottom) for top, bottom in bands(*image.size))
    return [zlib.crc32(image.crop(box).tobytes()) for box in boxes]

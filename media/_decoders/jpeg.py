"""Pillow's JPEG reader, made to accept a file that lacks only its end marker.

It runs on a worker thread.
"""

import zlib
from typing import IO

from PIL import Image, JpegImagePlugin

from media._decoders.bands import bands

_END_MARKER = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
_NOISE = bytes(step * 151 % 255 for step in range(1, 64))
_RESTART_MARKERS = [bytes([0xFF, 0xD0 + number % 8]) for number in range(9)]
# The filler has arbitrary data at its start and after whichever restart marker is due. A finished
# scan passes over it all. It starts with ones, as libjpeg takes missing bits for zeros.
_FILLER = b"\xff\0" + b"".join(_NOISE + marker for marker in _RESTART_MARKERS)


class JpegFile(JpegImagePlugin.JpegImageFile):
    """A reader of a JPEG or of an MPO's first image, which appends `ending` to the file."""

    def __init__(self, file: IO[bytes], ending: bytes = _END_MARKER) -> None:
        super().__init__(file)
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

"""Pillow's JPEG reader, made to take a file that lacks only its end marker."""

import zlib
from typing import IO

from PIL import Image, JpegImagePlugin

from media._decoders.bit_depth import bands

_END = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
# Arbitrary data, also after whichever restart marker is due. A finished scan passes over it all.
# It starts with ones, as libjpeg takes missing bits for zeros.
_FILLER = b"\xff\0" + b"".join(
    bytes(step * 151 % 255 for step in range(1, 64)) + bytes([0xFF, 0xD0 + restart % 8])
    for restart in range(9)
)


class JpegFile(JpegImagePlugin.JpegImageFile):
    """Also reads an MPO's first picture."""

    def __init__(self, file: IO[bytes], ending: bytes = _END) -> None:
        super().__init__(file)
        self._file = file
        self._ending = ending
        # The header ends with that of the first scan, whose length gives its number of colours.
        file.seek(max(0, file.tell() - 8 - 2 * self.layers))
        self.has_many_scans = "progressive" in self.info or file.read(2) != _START_OF_SCAN

    def load_read(self, read_bytes: int) -> bytes:
        if block := self._file.read(read_bytes):
            return block
        block, self._ending = self._ending, b""
        return block

    def draft_as(self, other: "JpegFile") -> None:
        self._size, self.decoderconfig = other.size, other.decoderconfig

    def load_whole(self) -> None:
        """Load the picture, and fail if any of it is missing.

        Given an early end marker, libjpeg makes up the rest in silence. But only a picture that
        is unfinished changes when more data comes before the marker.
        """
        self.load()
        if self._ending:
            return
        before = _checksum(self)
        self._file.seek(0)
        again = JpegFile(self._file, _FILLER + _END)
        again.draft_as(self)
        again.tile = [again.tile[0]._replace(extents=(0, 0, *self.size))]
        again.im = self.im  # Decodes over the first try, to need no more memory.
        again.load()
        if _checksum(again) != before:
            raise OSError("the last scan is unfinished")


def _checksum(image: Image.Image) -> list[int]:
    boxes = ((0, top, image.width, bottom) for top, bottom in bands(*image.size))
    return [zlib.crc32(image.crop(box).tobytes()) for box in boxes]

"""Pillow's PNG reader, made to skip metadata that does not change the image.

It runs on a worker thread.
"""

from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image, PngImagePlugin

from media._decoders.bands import bands

_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
# These optional chunks bear on the first frame.
_USED_CHUNKS = (b"tRNS", b"iCCP", b"eXIf", b"pHYs")
# A text chunk with one of these keywords can hold an orientation.
_USED_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")


class _ChunkReader(PngImagePlugin.PngStream):
    """A reader that takes each used optional chunk once, and lets none of them spoil the image."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._file = file
        self._unread_chunks = set(_USED_CHUNKS)
        self._unread_keywords = set(_USED_KEYWORDS)

    def call(self, cid: bytes, pos: int, length: int) -> bytes:
        """Read or skip the chunk of type `cid`, whose `length` bytes start at `pos`."""
        if not _is_optional(cid):
            return super().call(cid, pos, length)
        if cid in _TEXT_CHUNKS:
            name, _, _ = self._file.read(min(length, 80)).partition(b"\0")
            unread = self._unread_keywords
        else:
            name = cid
            unread = self._unread_chunks
        if name in unread:
            unread.remove(name)
            self._file.seek(pos)
            # The chunk may be damaged, or too large to inflate.
            with suppress(ValueError, SyntaxError, IndexError):
                super().call(cid, pos, length)
        self._file.seek(pos + length)
        return b""

    def crc(self, cid: bytes, data: bytes) -> None:
        """Verify the checksum of a chunk, unless the chunk is optional."""
        if _is_optional(cid):
            self.crc_skip(cid, data)
        else:
            super().crc(cid, data)


def _is_optional(cid: bytes) -> bool:
    return cid[:1].islower()


class PngFile(PngImagePlugin.PngImageFile):
    """A reader of a PNG. Of an animated one, it reads the still image that stands for it."""

    # Pillow makes its chunk reader in the midst of opening, so this is the one place to swap it.
    @property
    def png(self) -> PngImagePlugin.PngStream | None:
        """Return the chunk reader, which is always a `_ChunkReader`."""
        return self._chunks

    @png.setter
    def png(self, chunks: PngImagePlugin.PngStream | None) -> None:
        self._chunks = _ChunkReader(chunks.fp) if chunks and chunks.fp else None

    @property
    def first_data_length(self) -> int:
        """Return the length of the first chunk of pixels. It is known until the image is loaded."""
        assert self.fp is not None
        position = self.fp.tell()
        self.fp.seek(self.tile[0].offset - 8)
        length = int.from_bytes(self.fp.read(4))
        self.fp.seek(position)
        return length

    def load_end(self) -> None:
        """Read nothing after the pixels."""

    def load_whole(self) -> None:
        """Load the image, and mend its transparent colour, which Pillow does not rescale."""
        # Loading discards the file and the tiles.
        file = self.fp
        raw_mode = self.tile[0].args
        transparent = self.info.get("transparency")
        self.load()
        if transparent is None:
            return
        if raw_mode in ("L;2", "L;4"):
            max_value = 3 if raw_mode == "L;2" else 15
            self.info["transparency"] = (transparent & max_value) * 255 // max_value
        elif raw_mode == "RGB;16B":
            assert file is not None
            file.seek(0)
            self._apply_16_bit_transparency(PngFile(file), transparent)

    def _apply_16_bit_transparency(
        self, low_bytes: "PngFile", colour: tuple[int, int, int]
    ) -> None:
        """Add an alpha channel that hides the pixels of a 16-bit `colour`.

        Pillow kept only the high byte of each sample. `low_bytes` is a second reader of the file,
        which gives the low ones by reading it as little-endian.
        """
        low_bytes.tile = [low_bytes.tile[0]._replace(args="RGB;16L")]
        colour_high, colour_low = np.divmod(colour, 256)
        alpha = Image.new("L", self.size)
        for top, bottom in bands(*self.size):
            box = (0, top, self.width, bottom)
            differs = np.array(self.crop(box)) != colour_high
            differs |= np.array(low_bytes.crop(box)) != colour_low
            alpha.paste(Image.fromarray(differs.any(axis=2)), box)
        del self.info["transparency"]
        self.putalpha(alpha)

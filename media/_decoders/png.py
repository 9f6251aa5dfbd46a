"""Pillow's PNG reader, made to pass over metadata that does not change the picture."""

from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image, PngImagePlugin

from media._decoders.bit_depth import bands

_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
# The optional chunks that bear on the first frame, and the texts that can hold an orientation.
_USED = (b"tRNS", b"iCCP", b"eXIf", b"pHYs")
_USED_TEXTS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")


class _Chunks(PngImagePlugin.PngStream):
    """Reads each optional chunk that is used once, and lets none of them spoil the picture."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._file = file
        self._unread = {*_USED, *_USED_TEXTS}

    def call(self, cid: bytes, pos: int, length: int) -> bytes:
        if not _is_optional(cid):
            return super().call(cid, pos, length)
        name = self._file.read(min(length, 80)).partition(b"\0")[0] if cid in _TEXTS else cid
        if name in self._unread and (name in _USED) == (name == cid):
            self._unread.remove(name)
            self._file.seek(pos)
            with suppress(ValueError, SyntaxError, IndexError):  # Too large to inflate, or damaged.
                super().call(cid, pos, length)
        self._file.seek(pos + length)
        return b""

    def crc(self, cid: bytes, data: bytes) -> None:
        if _is_optional(cid):
            self.crc_skip(cid, data)
        else:
            super().crc(cid, data)


def _is_optional(cid: bytes) -> bool:
    return cid[:1].islower()


class PngFile(PngImagePlugin.PngImageFile):
    """Of an animation, it reads the picture that stands for it."""

    # Pillow makes its chunk reader in the midst of opening, so this is the one place to swap it.
    @property
    def png(self) -> PngImagePlugin.PngStream | None:
        return self._chunks

    @png.setter
    def png(self, chunks: PngImagePlugin.PngStream | None) -> None:
        self._chunks = _Chunks(chunks.fp) if chunks and chunks.fp else None

    @property
    def first_data_length(self) -> int:
        """The length of the first chunk of pixels. It is known until the image is loaded."""
        assert self.fp is not None
        position = self.fp.tell()
        self.fp.seek(self.tile[0].offset - 8)
        length = int.from_bytes(self.fp.read(4))
        self.fp.seek(position)
        return length

    def load_end(self) -> None:
        """Read nothing after the pixels."""

    def load_whole(self) -> None:
        """Load the picture. Pillow rescales its pixels, but not its transparent colour."""
        file, layout, key = self.fp, self.tile[0].args, self.info.get("transparency")
        self.load()
        if key is not None and layout in ("L;2", "L;4"):
            top = 3 if layout == "L;2" else 15
            self.info["transparency"] = (key & top) * 255 // top
        elif key is not None and layout == "RGB;16B":
            assert file is not None
            file.seek(0)
            self._apply_deep_key(PngFile(file), key)

    def _apply_deep_key(self, low: "PngFile", key: tuple[int, int, int]) -> None:
        # Pillow kept the high bytes. Reading the file as little-endian gives the low ones.
        low.tile = [low.tile[0]._replace(args="RGB;16L")]
        high_key, low_key = np.divmod(key, 256)
        alpha = Image.new("L", self.size)
        for top, bottom in bands(*self.size):
            box = (0, top, self.width, bottom)
            differs = (np.array(self.crop(box)) != high_key) | (np.array(low.crop(box)) != low_key)
            alpha.paste(Image.fromarray(differs.any(axis=2)), box)
        del self.info["transparency"]
        self.putalpha(alpha)

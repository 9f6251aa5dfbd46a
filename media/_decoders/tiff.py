"""TIFFs of more than 8 bits a sample, of which Pillow reads only the commonest layouts right.

Pillow still reads the tags, and libtiff decompresses the data: each plane is handed to them as an
8-bit grey picture whose pixels are the plane's bytes. numpy then reads those as samples.
"""

import io
from collections.abc import Sequence
from types import MappingProxyType
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, TiffTags
from PIL import TiffImagePlugin as tiff

from media._decoders.levels import bands, likely_range, to_levels
from media._errors import MediaError

_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK = 0, 1, 2, 3, 5
_MODES = MappingProxyType(
    {_WHITE_IS_ZERO: "L", _GREY: "L", _RGB: "RGB", _PALETTE: "RGB", _CMYK: "CMYK"}
)
_KINDS = MappingProxyType({1: "u", 2: "i", 3: "f", 4: "u"})  # By SampleFormat.
_ALPHAS = MappingProxyType({1: "a", 2: "A"})  # By ExtraSamples: premultiplied, or not.
_RAW, _PACKBITS = 1, 32773
_PREDICTED = (5, 8, 32946, 34925, 50000)  # LZW, Deflate, LZMA and Zstandard.
_COMMON = ((_GREY, 1), (_RGB, 3), (_RGB, 4), (_CMYK, 4))  # Colours and samples, at 16 bits.


def open_tiff(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open the first page with the reader that suits it."""
    tags = _read_tags(file)
    bits = _first(tags, tiff.BITSPERSAMPLE, 1)
    common = (
        (bits, _first(tags, tiff.SAMPLEFORMAT, 1)) == (16, 1)
        and (tags.get(tiff.PHOTOMETRIC_INTERPRETATION), tags.get(tiff.SAMPLESPERPIXEL)) in _COMMON
        and tags.get(tiff.PLANAR_CONFIGURATION, 1) == tags.get(tiff.FILLORDER, 1) == 1
    )
    file.seek(0)
    return tiff.TiffImageFile(file) if bits <= 8 or common else DeepTiffFile(file)


def _read_tags(file: IO[bytes]) -> tiff.ImageFileDirectory_v2:
    head = file.read(16)
    big = b"+" in head[2:4]
    tags = tiff.ImageFileDirectory_v2(b"II+\0" + head[4:] if big else head[:8], head[:2])
    file.seek(tags.next)
    tags.load(file)
    return tags


def _first(tags: tiff.ImageFileDirectory_v2, tag: int, default: int) -> int:
    return int(np.ravel(tags.get(tag) or default)[0])


class DeepTiffFile(ImageFile.ImageFile):
    """Loads as 8 bits a sample. Unlike Pillow's reader, it leaves the orientation to be applied."""

    format = "deep TIFF"

    def _open(self) -> None:
        assert self.fp is not None
        self._file = self.fp
        self._tags = tags = _read_tags(self.fp)
        self._size = int(tags[tiff.IMAGEWIDTH]), int(tags[tiff.IMAGELENGTH])
        self._bits = _first(tags, tiff.BITSPERSAMPLE, 1)
        self._colours = tags.get(tiff.PHOTOMETRIC_INTERPRETATION, _GREY)
        self._compression = tags.get(tiff.COMPRESSION, _RAW)
        kind = _KINDS[_first(tags, tiff.SAMPLEFORMAT, 1)]
        packed = self._bits < 32 and self._bits % 8 and kind == "u"
        if not (
            self._colours in _MODES
            and self._compression in (_RAW, _PACKBITS, *_PREDICTED)
            and (packed or self._bits in (16, 32, 64))
            and len(set(tags[tiff.BITSPERSAMPLE])) == 1
        ):
            raise MediaError(f"this kind of {self._bits}-bit TIFF is not supported")
        self._dtype = np.dtype(f"{kind}{2 if self._bits <= 16 else max(4, self._bits // 8)}")

        self._mode = _MODES[self._colours]
        self._colour_count = 1 if self._colours == _PALETTE else len(self._mode)
        samples = int(tags.get(tiff.SAMPLESPERPIXEL, 1))
        self._has_alpha = False
        if samples > self._colour_count and self._colours in (_WHITE_IS_ZERO, _GREY, _RGB):
            extra = np.ravel(tags.get(tiff.EXTRASAMPLES, 2))[0]
            self._has_alpha = extra in _ALPHAS
            self._mode += _ALPHAS.get(extra, "")
        self._used = self._colour_count + self._has_alpha

        planar = tags.get(tiff.PLANAR_CONFIGURATION, 1) == 2
        self._planes, self._interleaved = (self._used, 1) if planar else (1, samples)
        # Strips are read as one column of tiles that are as wide as the picture.
        self._tiled = tiff.TILEWIDTH in tags
        self._tile_width = int(tags.get(tiff.TILEWIDTH, self.width))
        self._tile_height = int(
            tags[tiff.TILELENGTH]
            if self._tiled
            else min(tags.get(tiff.ROWSPERSTRIP, self.height), self.height)
        )
        if samples < self._used or min(*self.size, self._tile_width, self._tile_height) < 1:
            raise SyntaxError("impossible dimensions")
        self._across = -(-self.width // self._tile_width)
        self._tiles = self._across * -(-self.height // self._tile_height)
        self._row_bytes = -(-self._tile_width * self._interleaved * self._bits // 8)
        self._rows = self._tiles * self._tile_height if self._tiled else self.height

        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = tags.get(ExifTags.Base.Orientation, 1)
        self.info = {"exif": exif.tobytes(), "icc_profile": tags.get(tiff.ICCPROFILE)}

    def scratch_bytes(self, file_size: int) -> int:
        """Return the most that loading holds beside the loaded picture."""
        samples = self.width * self.height * self._used * self._dtype.itemsize
        # libtiff's buffer, and as much for the decompressor's window.
        rows = self._rows + 2 * self._tile_height
        return samples + (rows + 64) * self._row_bytes + 2 * file_size + 1000 * self._tiles

    def load(self) -> Any:
        if self._im is None:
            samples = np.empty((self.height, self.width, self._used), self._dtype)
            for plane in range(self._planes):
                self._fill(samples[..., plane : plane + self._interleaved], plane)
            self.im = self._picture(samples).im
        return Image.Image.load(self)

    def _fill(self, samples: NDArray[Any], plane: int) -> None:
        stored = self._decompress(plane)
        height = self._tile_height if self._tiled else self.height
        for number, start in enumerate(range(0, self._rows, height)):
            y, x = number // self._across * height, number % self._across * self._tile_width
            tile = samples[y : y + height, x : x + self._tile_width]
            for top, bottom in bands(self._row_bytes, len(tile)):
                rows = self._unpack(stored[start + top : start + bottom])
                tile[top:bottom] = rows[:, : tile.shape[1], : tile.shape[2]]

    def _decompress(self, plane: int) -> NDArray[np.uint8]:
        """Return a plane's bytes, with its tiles one below another."""
        tags, ours = self._tags, slice(plane * self._tiles, (plane + 1) * self._tiles)
        offsets = (tags.get(tiff.TILEOFFSETS) or tags[tiff.STRIPOFFSETS])[ours]
        lengths = (tags.get(tiff.TILEBYTECOUNTS) or tags[tiff.STRIPBYTECOUNTS])[ours]
        if len(offsets) != self._tiles:
            raise OSError("strips are missing")
        grey = tiff.TiffImageFile(self._as_grey(offsets, lengths))
        stored = np.zeros((self._rows, self._row_bytes), np.uint8)
        grey.im = Image.frombuffer("L", grey.size, stored, "raw", "L", 0, 1).im  # Not a copy.
        grey.load()
        return stored

    def _as_grey(self, offsets: Sequence[int], lengths: Sequence[int]) -> IO[bytes]:
        tags = tiff.ImageFileDirectory_v2()
        for tag, value in {
            tiff.IMAGEWIDTH: self._row_bytes,
            tiff.IMAGELENGTH: self._rows,
            tiff.BITSPERSAMPLE: 8,
            tiff.COMPRESSION: self._compression,
            tiff.PHOTOMETRIC_INTERPRETATION: _GREY,
            tiff.FILLORDER: self._tags.get(tiff.FILLORDER, 1),
            tiff.ROWSPERSTRIP: self._tile_height,
            tiff.STRIPOFFSETS: offsets,  # Pillow writes these as counted from the end of the tags.
            tiff.STRIPBYTECOUNTS: lengths,
        }.items():
            tags.tagtype[tag] = TiffTags.LONG
            tags[tag] = value
        head = io.BytesIO()
        tags.save(head)
        self._file.seek(0)
        return io.BytesIO(head.getvalue() + self._file.read())

    def _unpack(self, rows: NDArray[np.uint8]) -> NDArray[Any]:
        """Read rows of bytes as rows of pixels."""
        shape = (len(rows), self._tile_width, self._interleaved)
        if self._bits % 8:
            bits = np.unpackbits(rows, axis=1, count=shape[1] * shape[2] * self._bits)
            weights = (1 << np.arange(self._bits)[::-1]).astype(self._dtype)
            return np.asarray(bits.reshape(*shape, self._bits) @ weights)
        predictor = self._tags.get(tiff.PREDICTOR) if self._compression in _PREDICTED else None
        size = self._dtype.itemsize
        if predictor == 3:  # Differences of bytes, with each row's most significant ones first.
            summed = rows.reshape(len(rows), -1, shape[2]).cumsum(axis=1, dtype=np.uint8)
            ordered = summed.reshape(len(rows), size, -1).swapaxes(1, 2).copy()
            return ordered.view(self._dtype.newbyteorder(">")).reshape(shape)
        order = "<" if self._tags.prefix == tiff.II else ">"
        words = rows.view(f"{order}u{size}").reshape(shape).astype(f"u{size}")
        if predictor == 2:  # Differences of samples.
            words.cumsum(axis=1, out=words)
        return words.view(self._dtype)

    def _picture(self, samples: NDArray[Any]) -> Image.Image:
        colour, alpha = samples[..., : self._colour_count], samples[..., self._colour_count :]
        black, white = 0.0, 2.0**self._bits - 1
        if self._dtype.kind != "u" or self._bits > 16:
            black, white = likely_range(colour[top:end] for top, end in bands(*self.size))
        if self._colours == _WHITE_IS_ZERO:
            black, white = white, black
        opaque = 1 if self._dtype.kind == "f" else 2.0 ** (self._bits - (self._dtype.kind == "i"))
        picture = Image.new(self.mode, self.size)
        palette = np.reshape(self._tags.get(tiff.COLORMAP, ()), (3, -1)).T
        for top, bottom in bands(4 * self.width, self.height):
            if self._colours == _PALETTE:
                levels = to_levels(palette[colour[top:bottom, :, 0]], 0, 65535)
            else:
                levels = to_levels(colour[top:bottom], black, white)
            levels = np.dstack([levels, to_levels(alpha[top:bottom], 0, opaque)])
            picture.paste(Image.frombytes(self.mode, (self.width, bottom - top), levels), (0, top))
        return picture

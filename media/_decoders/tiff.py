"""TIFFs with deep or extra samples, of which Pillow reads only the commonest layouts right.

Pillow still reads the tags, and libtiff decompresses the data: each plane is handed to them as an
8-bit grey picture whose pixels are the plane's bytes. numpy then reads those as samples.
"""

import io
from collections.abc import Sequence
from types import MappingProxyType
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, TiffTags
from PIL import TiffImagePlugin as tiff

from media._decoders.bit_depth import bands, likely_range, to_uint8
from media._decoders.pixels import srgb_transform
from media._errors import MediaError

_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _CIE_LAB, _ICC_LAB = 0, 1, 2, 3, 5, 6, 8, 9
_MODES = MappingProxyType(
    {
        _WHITE_IS_ZERO: "L",
        _GREY: "L",
        _RGB: "RGB",
        _PALETTE: "RGB",
        _CMYK: "CMYK",
        _YCBCR: "YCbCr",
        _CIE_LAB: "LAB",
        _ICC_LAB: "LAB",
    }
)
_KINDS = MappingProxyType({1: "u", 2: "i", 3: "f", 4: "u"})  # By SampleFormat.
_ASSOCIATED, _UNASSOCIATED = 1, 2  # The ExtraSamples that are alpha: premultiplied, or not.
_INK_SET = 332
_RAW, _PACKBITS = 1, 32773
_PREDICTED = (5, 8, 32946, 34925, 50000)  # LZW, Deflate, LZMA and Zstandard.
_BYTE_CODECS = (_RAW, _PACKBITS, *_PREDICTED)  # These know nothing of pixels.
_PILLOW_CODECS = (2, 3, 4, 6, 7, 32771, 32809)  # Those of faxes, JPEG and ThunderScan.
# The photometric interpretations and numbers of samples that are left to Pillow.
_COMMON = ((_GREY, 1), (_RGB, 3), (_RGB, 4), (_CMYK, 4))


def open_tiff(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open the first page with the reader that suits it."""
    tags = _read_tags(file)
    if not {tiff.IMAGEWIDTH, tiff.IMAGELENGTH} <= tags.keys():
        raise SyntaxError("the dimensions are missing")
    if tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == _CMYK and tags.get(_INK_SET, 1) != 1:
        raise _unsupported(tags)
    compression = tags.get(tiff.COMPRESSION, _RAW)
    if compression not in (*_BYTE_CODECS, *_PILLOW_CODECS):
        raise _unsupported(tags)
    file.seek(0)
    is_big_endian_bigtiff = file.read(4) == b"MM\0+"  # Pillow misreads its header.
    file.seek(0)
    if _suits_pillow(tags) and not is_big_endian_bigtiff:
        try:
            return tiff.TiffImageFile(file)
        except SyntaxError as error:
            if "unknown pixel mode" not in str(error) and "samples per pixel" not in str(error):
                raise
        file.seek(0)
    return DeepTiffFile(file)


def _suits_pillow(tags: tiff.ImageFileDirectory_v2) -> bool:
    bits = _first(tags, tiff.BITSPERSAMPLE, 1)
    colours = tags.get(tiff.PHOTOMETRIC_INTERPRETATION)
    samples = tags.get(tiff.SAMPLESPERPIXEL, 1)
    interleaved = tags.get(tiff.PLANAR_CONFIGURATION, 1) == 1
    if tags.get(tiff.COMPRESSION, _RAW) in _PILLOW_CODECS:
        planes_work = samples == 1 or colours in (_RGB, _CMYK) or (colours, samples) == (_YCBCR, 3)
        return bits <= 8 and (interleaved or planes_work)
    if colours == _YCBCR:
        return bits == 8 and _is_subsampled(tags)
    if _first(tags, tiff.SAMPLEFORMAT, 1) != 1 and bits > 8:
        return False
    if bits <= 8 and samples == 1:
        return bool(interleaved)
    return (
        bits in (8, 16)
        and (colours, samples) in _COMMON
        and interleaved
        and tags.get(tiff.FILLORDER, 1) == 1
    )


def _is_subsampled(tags: tiff.ImageFileDirectory_v2) -> bool:
    return tuple(tags.get(tiff.YCBCRSUBSAMPLING, (2, 2))) != (1, 1)


def _unsupported(tags: tiff.ImageFileDirectory_v2) -> MediaError:
    return MediaError(
        f"this kind of {_first(tags, tiff.BITSPERSAMPLE, 1)}-bit TIFF is not supported "
        f"(photometric interpretation {_first(tags, tiff.PHOTOMETRIC_INTERPRETATION, 0)}, "
        f"{_first(tags, tiff.SAMPLESPERPIXEL, 1)} samples, "
        f"compression {_first(tags, tiff.COMPRESSION, _RAW)}); convert it to PNG"
    )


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
        self.tags = tags = _read_tags(self.fp)
        self._size = int(tags[tiff.IMAGEWIDTH]), int(tags[tiff.IMAGELENGTH])
        self._bits = _first(tags, tiff.BITSPERSAMPLE, 1)
        samples = int(tags.get(tiff.SAMPLESPERPIXEL, 1))
        self._colours = tags.get(tiff.PHOTOMETRIC_INTERPRETATION, _RGB if samples > 2 else _GREY)
        self._compression = tags.get(tiff.COMPRESSION, _RAW)
        kind = _KINDS.get(_first(tags, tiff.SAMPLEFORMAT, 1))
        packed = self._bits < 32 and self._bits % 8 and kind == "u"
        whole = self._bits in (16, 32, 64) or (self._bits == 8 and kind != "f")
        if not (
            kind
            and self._colours in _MODES
            and self._compression in _BYTE_CODECS
            and (packed or whole)
            and len(set(tags.get(tiff.BITSPERSAMPLE, (1,)))) == 1
            and not (self._colours == _YCBCR and _is_subsampled(tags))
            and (kind == "u" or _MODES[self._colours] not in ("YCbCr", "LAB"))
        ):
            raise _unsupported(tags)
        sample_bytes = next(size for size in (1, 2, 4, 8) if self._bits <= 8 * size)
        self._dtype = np.dtype(f"{kind}{sample_bytes}")

        self._colour_mode = _MODES[self._colours]
        self._colour_count = Image.getmodebands(self._colour_mode)
        if self._colours == _PALETTE:
            self._colour_count = 1
        elif self._colour_mode == "LAB" and samples < 3:  # It has only lightness.
            raise _unsupported(tags)
        self._find_alpha(samples)
        # Pillow has no alpha for the other modes, so their colours are converted while loading.
        self._converts = self._colour_mode in ("YCbCr", "LAB") or (
            self._colour_mode == "CMYK" and self._alpha is not None
        )
        self._mode = "RGB" if self._converts else self._colour_mode
        self._used = self._colour_count
        if self._alpha is not None:
            self._mode += "A"
            self._used = self._alpha + 1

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

    def _find_alpha(self, samples: int) -> None:
        """Set the index of the first sample that is alpha. Other extra samples are not shown."""
        meanings = self.tags.get(tiff.EXTRASAMPLES, ())
        if not meanings and (self._colour_mode, samples) in (("L", 2), ("RGB", 4)):
            meanings = (_UNASSOCIATED,)
        self._alpha: int | None = None
        self._premultiplied = False
        for index, meaning in zip(range(self._colour_count, samples), meanings, strict=False):
            if meaning in (_ASSOCIATED, _UNASSOCIATED):
                self._alpha = index
                self._premultiplied = meaning == _ASSOCIATED
                return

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
            if self._converts and self._colour_mode != "YCbCr":  # Its profile is one of RGB.
                del self.info["icc_profile"]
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
        tags, ours = self.tags, slice(plane * self._tiles, (plane + 1) * self._tiles)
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
            tiff.FILLORDER: self.tags.get(tiff.FILLORDER, 1),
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
        predictor = self.tags.get(tiff.PREDICTOR) if self._compression in _PREDICTED else None
        size = self._dtype.itemsize
        if predictor == 3:  # Differences of bytes, with each row's most significant ones first.
            summed = rows.reshape(len(rows), -1, shape[2]).cumsum(axis=1, dtype=np.uint8)
            ordered = summed.reshape(len(rows), size, -1).swapaxes(1, 2).copy()
            return ordered.view(self._dtype.newbyteorder(">")).reshape(shape)
        order = "<" if self.tags.prefix == tiff.II else ">"
        words = rows.view(f"{order}u{size}").reshape(shape).astype(f"u{size}")
        if predictor == 2:  # Differences of samples.
            words.cumsum(axis=1, out=words)
        return words.view(self._dtype)

    def _picture(self, samples: NDArray[Any]) -> Image.Image:
        colour = samples[..., : self._colour_count]
        black, white = 0.0, 2.0**self._bits - 1
        if self._dtype.kind != "u" or self._bits > 16:
            black, white = likely_range(colour[top:end] for top, end in bands(*self.size))
        if self._colours == _WHITE_IS_ZERO:
            black, white = white, black
        opaque = 1 if self._dtype.kind == "f" else int(np.iinfo(self._dtype).max)
        opaque = min(opaque, 2**self._bits - 1)
        transform = None
        if self._converts:
            transform = _rgb_transform(self._colour_mode, self.info["icc_profile"])
        palette = np.reshape(self.tags.get(tiff.COLORMAP, ()), (3, -1)).T
        picture = Image.new(self.mode, self.size)
        for top, bottom in bands(4 * self.width, self.height):
            alpha = None if self._alpha is None else samples[top:bottom, :, self._alpha]
            if self._colours == _PALETTE:
                levels = to_uint8(palette[colour[top:bottom, :, 0]], 0, 65535)
            else:
                coverage = alpha / opaque if alpha is not None and self._premultiplied else None
                levels = self._levels(colour[top:bottom], coverage, black, white)
            band = Image.frombytes(self._colour_mode, (self.width, bottom - top), levels.tobytes())
            if self._converts:
                band = band.convert("RGB") if transform is None else transform.apply(band)
            if alpha is not None:
                band.putalpha(Image.fromarray(to_uint8(alpha, 0, opaque)))
            picture.paste(band, (0, top))
        return picture

    def _levels(
        self, colour: NDArray[Any], coverage: NDArray[Any] | None, black: float, white: float
    ) -> NDArray[np.uint8]:
        """Return colours as Pillow reads them. Any `coverage` is what they were multiplied by."""
        if self._colours == _CIE_LAB:  # Its a* and b* are signed, and are offset for the scaling.
            colour = colour ^ np.array([0, 1, 1], colour.dtype) << (self._bits - 1)
        if coverage is not None:
            neutral = np.zeros(self._colour_count)
            if self._colour_mode in ("YCbCr", "LAB"):
                neutral[1:] = 2 ** (self._bits - 1)
            with np.errstate(all="ignore"):
                colour = neutral + (colour - neutral) / coverage[..., None]
        elif colour.dtype == np.uint8 and (black, white) == (0, 255):
            return self._signed(colour)
        return self._signed(to_uint8(colour, black, white))

    def _signed(self, levels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return levels with a* and b* in two's complement, if they are Lab."""
        return levels ^ np.array([0, 128, 128], np.uint8) if self._colour_mode == "LAB" else levels


def _rgb_transform(mode: str, profile: object) -> ImageCms.ImageCmsTransform | None:
    """Build the conversion of a band's colours to sRGB, unless Pillow's own is right."""
    if mode == "LAB":
        lab, srgb = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(lab, srgb, "LAB", "RGB")
    return srgb_transform(profile, mode) if mode == "CMYK" else None

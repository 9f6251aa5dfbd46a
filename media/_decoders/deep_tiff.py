"""A reader of TIFFs with deep or extra samples, which Pillow misreads. It runs on a worker thread.

Pillow still reads the tags, and libtiff decompresses the data: each plane is handed to them as an
8-bit grey image whose pixels are the plane's bytes. numpy then reads those bytes as samples. For
example, a 100x50 image of interleaved 32-bit RGB is decompressed as a 1200x50 grey image.
"""

import io
from collections.abc import Sequence
from types import MappingProxyType
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, TiffTags
from PIL import TiffImagePlugin as tiff

from media._decoders.bands import bands
from media._decoders.bit_depth import likely_range, to_uint8
from media._decoders.pixels import srgb_transform
from media._decoders.tiff_tags import (
    BYTE_CODECS,
    CIE_LAB,
    CMYK,
    GREY,
    ICC_LAB,
    PALETTE,
    PREDICTOR_CODECS,
    RGB,
    UNCOMPRESSED,
    WHITE_IS_ZERO,
    YCBCR,
    first_value,
    is_subsampled,
    read_tags,
    unsupported,
)

_MODE_BY_PHOTOMETRIC = MappingProxyType(
    {
        WHITE_IS_ZERO: "L",
        GREY: "L",
        RGB: "RGB",
        PALETTE: "RGB",
        CMYK: "CMYK",
        YCBCR: "YCbCr",
        CIE_LAB: "LAB",
        ICC_LAB: "LAB",
    }
)
_CHROMA_MODES = ("YCbCr", "LAB")  # Their second and third channels are centred on a neutral value.
_DTYPE_KIND_BY_SAMPLE_FORMAT = MappingProxyType({1: "u", 2: "i", 3: "f", 4: "u"})

# These values of ExtraSamples mean alpha.
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2

# These are values of Predictor.
_HORIZONTAL_PREDICTOR = 2
_FLOAT_PREDICTOR = 3


class DeepTiffFile(ImageFile.ImageFile):
    """A reader that loads a TIFF as 8 bits a sample.

    Unlike Pillow's reader, it leaves the orientation to be applied.
    """

    format = "deep TIFF"

    def _open(self) -> None:
        assert self.fp is not None
        self._file = self.fp
        tags = read_tags(self.fp)
        self.tags = tags
        self._size = (int(tags[tiff.IMAGEWIDTH]), int(tags[tiff.IMAGELENGTH]))
        self._bits = first_value(tags, tiff.BITSPERSAMPLE, 1)
        self._num_samples = int(tags.get(tiff.SAMPLESPERPIXEL, 1))
        default_photometric = RGB if self._num_samples > 2 else GREY
        self._photometric = tags.get(tiff.PHOTOMETRIC_INTERPRETATION, default_photometric)
        self._compression = tags.get(tiff.COMPRESSION, UNCOMPRESSED)

        kind = _DTYPE_KIND_BY_SAMPLE_FORMAT.get(first_value(tags, tiff.SAMPLEFORMAT, 1))
        if kind is None or not self._is_supported(kind):
            raise unsupported(tags)
        bytes_per_sample = next(size for size in (1, 2, 4, 8) if self._bits <= 8 * size)
        self._dtype = np.dtype(f"{kind}{bytes_per_sample}")
        self._set_channels()
        self._set_tiling()

        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = tags.get(ExifTags.Base.Orientation, 1)
        self.info = {"exif": exif.tobytes(), "icc_profile": tags.get(tiff.ICCPROFILE)}

    def _is_supported(self, kind: str) -> bool:
        """Say whether this reader can decode the file, whose samples are of numpy's `kind`."""
        if self._photometric not in _MODE_BY_PHOTOMETRIC or self._compression not in BYTE_CODECS:
            return False
        is_bit_packed = self._bits < 32 and self._bits % 8 != 0 and kind == "u"
        is_numpy_type = self._bits in (16, 32, 64) or (self._bits == 8 and kind != "f")
        if not (is_bit_packed or is_numpy_type):
            return False
        distinct_depths = set(self.tags.get(tiff.BITSPERSAMPLE, (1,)))
        if len(distinct_depths) != 1:
            return False
        if self._photometric == YCBCR and is_subsampled(self.tags):
            return False
        return kind == "u" or _MODE_BY_PHOTOMETRIC[self._photometric] not in _CHROMA_MODES

    def _set_channels(self) -> None:
        """Work out which samples of a pixel are colour and alpha, and the loaded image's mode."""
        self._colour_mode = _MODE_BY_PHOTOMETRIC[self._photometric]
        self._num_colour_samples = Image.getmodebands(self._colour_mode)
        if self._photometric == PALETTE:
            self._num_colour_samples = 1
        elif self._colour_mode == "LAB" and self._num_samples < 3:  # It has only lightness.
            raise unsupported(self.tags)
        self._alpha_index, self._is_premultiplied = self._find_alpha()
        # Pillow has no alpha for the other modes, so their colours are converted while loading.
        is_cmyk_with_alpha = self._colour_mode == "CMYK" and self._alpha_index is not None
        self._converts_to_rgb = self._colour_mode in _CHROMA_MODES or is_cmyk_with_alpha
        self._mode = "RGB" if self._converts_to_rgb else self._colour_mode
        self._num_used_samples = self._num_colour_samples
        if self._alpha_index is not None:
            self._mode += "A"
            self._num_used_samples = self._alpha_index + 1

    def _find_alpha(self) -> tuple[int | None, bool]:
        """Return the index of the first sample that is alpha, and whether it is premultiplied.

        Other extra samples are not shown.
        """
        meanings = self.tags.get(tiff.EXTRASAMPLES, ())
        if not meanings and (self._colour_mode, self._num_samples) in (("L", 2), ("RGB", 4)):
            meanings = (_STRAIGHT_ALPHA,)
        extra_indices = range(self._num_colour_samples, self._num_samples)
        for index, meaning in zip(extra_indices, meanings, strict=False):
            if meaning in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA):
                return index, meaning == _PREMULTIPLIED_ALPHA
        return None, False

    def _set_tiling(self) -> None:
        """Work out the planes and tiles. Strips are one column of tiles as wide as the image."""
        tags = self.tags
        is_planar = tags.get(tiff.PLANAR_CONFIGURATION, 1) == 2
        self._num_planes = self._num_used_samples if is_planar else 1
        self._samples_per_plane = 1 if is_planar else self._num_samples
        self._is_tiled = tiff.TILEWIDTH in tags
        self._tile_width = int(tags.get(tiff.TILEWIDTH, self.width))
        if self._is_tiled:
            self._tile_height = int(tags[tiff.TILELENGTH])
        else:
            self._tile_height = int(min(tags.get(tiff.ROWSPERSTRIP, self.height), self.height))
        shortest_side = min(self.width, self.height, self._tile_width, self._tile_height)
        if self._num_samples < self._num_used_samples or shortest_side < 1:
            raise SyntaxError("impossible dimensions")
        self._tiles_across = _ceil_div(self.width, self._tile_width)
        self._num_tiles = self._tiles_across * _ceil_div(self.height, self._tile_height)
        # These are the width and the height of the grey image that stands for one plane.
        self._row_bytes = _ceil_div(self._tile_width * self._samples_per_plane * self._bits, 8)
        self._num_rows = self._num_tiles * self._tile_height if self._is_tiled else self.height

    def scratch_bytes(self, file_size: int) -> int:
        """Return the peak bytes that loading holds beside the loaded image."""
        sample_bytes = self.width * self.height * self._num_used_samples * self._dtype.itemsize
        # libtiff buffers a tile, and the decompressor's window takes as much again.
        num_rows = self._num_rows + 2 * self._tile_height
        plane_bytes = (num_rows + 64) * self._row_bytes
        return sample_bytes + plane_bytes + 2 * file_size + 1000 * self._num_tiles

    def load(self) -> Any:
        """Decode the image, unless that is done already."""
        if self._im is None:
            samples = np.empty((self.height, self.width, self._num_used_samples), self._dtype)
            for plane in range(self._num_planes):
                self._read_plane(plane, samples[..., plane : plane + self._samples_per_plane])
            self.im = self._to_image(samples).im
            # The conversion has used up the profile, except that a YCbCr image's is one of RGB.
            if self._converts_to_rgb and self._colour_mode != "YCbCr":
                del self.info["icc_profile"]
        return Image.Image.load(self)

    def _read_plane(self, plane: int, out: NDArray[Any]) -> None:
        """Write the samples of a plane to `out`, with each tile in its place."""
        stored = self._decompress(plane)
        # Strips lie in order already, so together they are placed as one tile.
        tile_height = self._tile_height if self._is_tiled else self.height
        for tile_index, first_row in enumerate(range(0, self._num_rows, tile_height)):
            tile_row, tile_column = divmod(tile_index, self._tiles_across)
            y = tile_row * tile_height
            x = tile_column * self._tile_width
            tile = out[y : y + tile_height, x : x + self._tile_width]
            height, width, num_samples = tile.shape  # The image's edge may cut the tile short.
            for top, bottom in bands(self._row_bytes, height):
                rows = self._unpack(stored[first_row + top : first_row + bottom])
                tile[top:bottom] = rows[:, :width, :num_samples]

    def _decompress(self, plane: int) -> NDArray[np.uint8]:
        """Return a plane's bytes, with its tiles one below another."""
        tags = self.tags
        plane_tiles = slice(plane * self._num_tiles, (plane + 1) * self._num_tiles)
        offsets = (tags.get(tiff.TILEOFFSETS) or tags[tiff.STRIPOFFSETS])[plane_tiles]
        lengths = (tags.get(tiff.TILEBYTECOUNTS) or tags[tiff.STRIPBYTECOUNTS])[plane_tiles]
        if len(offsets) != self._num_tiles:
            raise OSError("strips are missing")
        grey = tiff.TiffImageFile(self._as_grey_file(offsets, lengths))
        stored = np.zeros((self._num_rows, self._row_bytes), np.uint8)
        # The grey image shares the array's memory, so loading it fills the array.
        grey.im = Image.frombuffer("L", grey.size, stored, "raw", "L", 0, 1).im
        grey.load()
        return stored

    def _as_grey_file(self, offsets: Sequence[int], lengths: Sequence[int]) -> IO[bytes]:
        """Return the file behind new tags, which call these tiles the strips of a grey image."""
        values = {
            tiff.IMAGEWIDTH: self._row_bytes,
            tiff.IMAGELENGTH: self._num_rows,
            tiff.BITSPERSAMPLE: 8,
            tiff.COMPRESSION: self._compression,
            tiff.PHOTOMETRIC_INTERPRETATION: GREY,
            tiff.FILLORDER: self.tags.get(tiff.FILLORDER, 1),
            tiff.ROWSPERSTRIP: self._tile_height,
            tiff.STRIPOFFSETS: offsets,  # Pillow writes these as counted from the end of the tags.
            tiff.STRIPBYTECOUNTS: lengths,
        }
        tags = tiff.ImageFileDirectory_v2()
        for tag, value in values.items():
            tags.tagtype[tag] = TiffTags.LONG
            tags[tag] = value
        head = io.BytesIO()
        tags.save(head)
        self._file.seek(0)
        return io.BytesIO(head.getvalue() + self._file.read())

    def _unpack(self, rows: NDArray[np.uint8]) -> NDArray[Any]:
        """Read rows of bytes as rows of pixels, and undo any predictor."""
        num_rows = len(rows)
        shape = (num_rows, self._tile_width, self._samples_per_plane)
        if self._bits % 8 != 0:
            bits_per_row = self._tile_width * self._samples_per_plane * self._bits
            bits = np.unpackbits(rows, axis=1, count=bits_per_row)
            place_values = (1 << np.arange(self._bits)[::-1]).astype(self._dtype)
            return np.asarray(bits.reshape(*shape, self._bits) @ place_values)
        predictor = None
        if self._compression in PREDICTOR_CODECS:
            predictor = self.tags.get(tiff.PREDICTOR)
        itemsize = self._dtype.itemsize
        if predictor == _FLOAT_PREDICTOR:
            # A row holds differences of bytes, with the most significant bytes of all first.
            differences = rows.reshape(num_rows, -1, self._samples_per_plane)
            summed = differences.cumsum(axis=1, dtype=np.uint8)
            big_endian = summed.reshape(num_rows, itemsize, -1).swapaxes(1, 2).copy()
            return big_endian.view(self._dtype.newbyteorder(">")).reshape(shape)
        order = "<" if self.tags.prefix == tiff.II else ">"
        words = rows.view(f"{order}u{itemsize}").reshape(shape).astype(f"u{itemsize}")
        if predictor == _HORIZONTAL_PREDICTOR:  # A row holds differences of samples.
            words.cumsum(axis=1, out=words)
        return words.view(self._dtype)

    def _to_image(self, samples: NDArray[Any]) -> Image.Image:
        """Convert the samples to an 8-bit image of `self.mode`, band by band."""
        colour = samples[..., : self._num_colour_samples]
        black, white = self._black_and_white(colour)
        opaque = self._opaque_alpha()
        transform = None
        if self._converts_to_rgb:
            transform = _rgb_transform(self._colour_mode, self.info["icc_profile"])
        palette = np.reshape(self.tags.get(tiff.COLORMAP, ()), (3, -1)).T
        image = Image.new(self.mode, self.size)
        for top, bottom in bands(4 * self.width, self.height):
            alpha = None
            if self._alpha_index is not None:
                alpha = samples[top:bottom, :, self._alpha_index]
            if self._photometric == PALETTE:
                values = to_uint8(palette[colour[top:bottom, :, 0]], 0, 65535)
            else:
                coverage = None
                if alpha is not None and self._is_premultiplied:
                    coverage = alpha / opaque
                values = self._colour_to_uint8(colour[top:bottom], coverage, black, white)
            band = Image.frombytes(self._colour_mode, (self.width, bottom - top), values.tobytes())
            if self._converts_to_rgb:
                band = band.convert("RGB") if transform is None else transform.apply(band)
            if alpha is not None:
                band.putalpha(Image.fromarray(to_uint8(alpha, 0, opaque)))
            image.paste(band, (0, top))
        return image

    def _black_and_white(self, colour: NDArray[Any]) -> tuple[float, float]:
        """Return the sample values that stand for black and for white."""
        low = 0.0
        high = 2.0**self._bits - 1
        if self._dtype.kind != "u" or self._bits > 16:
            low, high = likely_range(colour[top:bottom] for top, bottom in bands(*self.size))
        if self._photometric == WHITE_IS_ZERO:
            return high, low
        return low, high

    def _opaque_alpha(self) -> int:
        """Return the alpha value of a fully opaque pixel."""
        if self._dtype.kind == "f":
            return 1
        return min(int(np.iinfo(self._dtype).max), (1 << self._bits) - 1)

    def _colour_to_uint8(
        self, colour: NDArray[Any], coverage: NDArray[Any] | None, black: float, white: float
    ) -> NDArray[np.uint8]:
        """Return colours as Pillow reads them. Any `coverage` is what they were multiplied by."""
        if self._photometric == CIE_LAB:  # Its a* and b* are signed, and are offset for scaling.
            sign_bits = np.array([0, 1, 1], colour.dtype) << (self._bits - 1)
            colour = colour ^ sign_bits
        if coverage is not None:
            neutral = np.zeros(self._num_colour_samples)
            if self._colour_mode in _CHROMA_MODES:
                neutral[1:] = 2 ** (self._bits - 1)
            with np.errstate(all="ignore"):
                colour = neutral + (colour - neutral) / coverage[..., None]
        is_scaled = colour.dtype == np.uint8 and black == 0 and white == 255
        if not is_scaled:
            colour = to_uint8(colour, black, white)
        if self._colour_mode == "LAB":  # Pillow reads a* and b* in two's complement.
            colour = colour ^ np.array([0, 128, 128], np.uint8)
        return colour


def _rgb_transform(mode: str, profile: object) -> ImageCms.ImageCmsTransform | None:
    """Build the conversion of a band's colours to sRGB, unless Pillow's own is right."""
    if mode == "LAB":
        lab = ImageCms.createProfile("LAB")
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(lab, srgb, "LAB", "RGB")
    if mode == "CMYK":
        return srgb_transform(profile, mode)
    return None


def _ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator

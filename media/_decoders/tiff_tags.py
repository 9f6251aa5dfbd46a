"""Reading a TIFF's tags on a worker thread, and the names of the values that they hold."""

from typing import IO

import numpy as np
from PIL import TiffImagePlugin as tiff

from media._errors import MediaError

# These are the values of PhotometricInterpretation.
WHITE_IS_ZERO = 0
GREY = 1
RGB = 2
PALETTE = 3
CMYK = 5
YCBCR = 6
CIE_LAB = 8
ICC_LAB = 9

# These are the values of Compression.
UNCOMPRESSED = 1
PACKBITS = 32773
PREDICTOR_CODECS = (5, 8, 32946, 34925, 50000)  # They are LZW, Deflate, LZMA and Zstandard.
BYTE_CODECS = (UNCOMPRESSED, PACKBITS, *PREDICTOR_CODECS)  # These know nothing of pixels.
PIXEL_CODECS = (2, 3, 4, 6, 7, 32771, 32809)  # They are those of faxes, JPEG and ThunderScan.


def read_tags(file: IO[bytes]) -> tiff.ImageFileDirectory_v2:
    """Read the tags of the directory that the file's header points at."""
    head = file.read(16)
    is_bigtiff = b"+" in head[2:4]
    # Pillow knows a BigTIFF only by its little-endian signature, so the byte order goes apart.
    header = b"II+\0" + head[4:] if is_bigtiff else head[:8]
    tags = tiff.ImageFileDirectory_v2(header, prefix=head[:2])
    file.seek(tags.next)
    tags.load(file)
    return tags


def first_value(tags: tiff.ImageFileDirectory_v2, tag: int, default: int) -> int:
    """Return the first value of a tag, which may hold one for each sample."""
    return int(np.ravel(tags.get(tag) or default)[0])


def is_subsampled(tags: tiff.ImageFileDirectory_v2) -> bool:
    """Say whether a YCbCr image has fewer samples of chroma than of luma."""
    return tuple(tags.get(tiff.YCBCRSUBSAMPLING, (2, 2))) != (1, 1)


def unsupported(tags: tiff.ImageFileDirectory_v2) -> MediaError:
    """Build the error for a valid TIFF that neither reader can decode."""
    bits = first_value(tags, tiff.BITSPERSAMPLE, 1)
    photometric = first_value(tags, tiff.PHOTOMETRIC_INTERPRETATION, 0)
    num_samples = first_value(tags, tiff.SAMPLESPERPIXEL, 1)
    compression = first_value(tags, tiff.COMPRESSION, UNCOMPRESSED)
    return MediaError(
        f"this kind of {bits}-bit TIFF is not supported (photometric interpretation {photometric}, "
        f"{num_samples} samples, compression {compression}); convert it to PNG"
    )

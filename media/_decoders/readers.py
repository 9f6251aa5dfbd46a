"""Opening an image's bytes with the reader for their format, on a worker thread."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import AvifImagePlugin, BmpImagePlugin, GifImagePlugin, Image, WebPImagePlugin

from media._decoders.formats import image_format, wrong_format
from media._decoders.jpeg import JpegFile
from media._decoders.png import PngFile
from media._decoders.tiff import open_tiff
from media._decoders.tiff_pages import TiffPage
from media._errors import MediaError
from media._policy import Policy, check_pixels
from media._pool import check_cancelled

# Pillow refuses a valid file in these words, such as a JPEG of 12 bits or a BMP that wraps a PNG.
_UNSUPPORTED_MESSAGE = re.compile(
    r"cannot handle \d+-|Unsupported BMP (compression|pixel depth|bitfields)"
)


class _CancellableFile(io.BytesIO):
    """A file that stops a cancelled job whenever Pillow asks for its next chunk.

    It seems to start with `head`, which spares a copy of a TIFF for each of its pages.
    """

    def __init__(self, data: bytes, head: bytes = b"") -> None:
        super().__init__(data)
        self._head = head

    def read(self, size: int | None = -1, /) -> bytes:
        check_cancelled()
        head = self._head[self.tell() :]
        chunk = super().read(size)
        if not head:
            return chunk
        return head[: len(chunk)] + chunk[len(head) :]


class _SingleFrameMixin(Image.Image):
    """A mixin that frees the decoder's copies of the image before Pillow allocates its own."""

    def load_prepare(self) -> None:
        vars(self).pop("_decoder", None)
        super().load_prepare()  # type: ignore[misc]


class _WebPFile(_SingleFrameMixin, WebPImagePlugin.WebPImageFile):
    """A reader of a WebP's first frame."""


class _AvifFile(_SingleFrameMixin, AvifImagePlugin.AvifImageFile):
    """A reader of an AVIF's first frame."""


@contextmanager
def open_image(
    source: bytes | TiffPage | Image.Image, policy: Policy, *, animation: bool = False
) -> Iterator[Image.Image]:
    """Yield the image with its size checked, and report any failure on it as bad input.

    Only its first frame can be loaded, unless it is a WebP that is opened as an `animation`.
    """
    format_name = "PIL"
    head = b""
    if isinstance(source, TiffPage):
        head = source.head
        source = source.data
    if isinstance(source, bytes):
        format_name = image_format(source) or ""
        if not format_name:
            raise wrong_format(source, "an image")
    try:
        if isinstance(source, bytes):
            image = _open_reader(format_name, _CancellableFile(source, head), animation)
        else:
            image = source
        if 0 in image.size:
            raise MediaError("the image is empty")
        what = "video" if animation else "image"
        check_pixels(image.width, image.height, what, policy, reducible=format_name == "JPEG")
        yield image
    except MediaError:
        raise
    except Image.DecompressionBombError as error:
        raise MediaError("the image is over the decoder's limit on pixels") from error
    except Exception as error:  # Pillow's readers fail with nearly every built-in type.
        if _UNSUPPORTED_MESSAGE.search(str(error)):
            raise MediaError(f"this kind of {format_name} image is not supported") from error
        raise MediaError(f"the {format_name} image is truncated or damaged") from error


def _open_reader(format_name: str, file: io.BytesIO, animation: bool) -> Image.Image:
    """Open the file with the reader of the format that `image_format` named."""
    # `Image.open` would depend on Pillow's global registry, which HEIC would have to be added to,
    # and on its global size limit.
    match format_name:
        case "JPEG":
            return JpegFile(file)
        case "PNG":
            return PngFile(file)
        case "GIF":
            return GifImagePlugin.GifImageFile(file)
        case "WebP":
            return WebPImagePlugin.WebPImageFile(file) if animation else _WebPFile(file)
        case "BMP":
            return BmpImagePlugin.BmpImageFile(file)
        case "TIFF":
            return open_tiff(file)
        case "AVIF":
            return _AvifFile(file)
    from pillow_heif import HeifImageFile

    heic: Image.Image = HeifImageFile(file)  # type: ignore[no-untyped-call]
    return heic

"""Opening an image's bytes with the reader for their format."""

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

# How Pillow refuses a valid file, such as a JPEG of 12 bits or a BMP that wraps a PNG.
_UNSUPPORTED = re.compile(r"cannot handle \d+-|Unsupported BMP (compression|pixel depth|bitfields)")


class _Blocks(io.BytesIO):
    """A file that stops a cancelled job whenever Pillow asks for its next block.

    It seems to start with `head`, which spares a copy of a TIFF for each of its pages.
    """

    def __init__(self, data: bytes, head: bytes = b"") -> None:
        super().__init__(data)
        self._head = head

    def read(self, size: int | None = -1, /) -> bytes:
        check_cancelled()
        head = self._head[self.tell() :]
        block = super().read(size)
        return head[: len(block)] + block[len(head) :] if head else block


class _OneFrame(Image.Image):
    """Frees the decoder's copies of the picture before Pillow allocates its own."""

    def load_prepare(self) -> None:
        vars(self).pop("_decoder", None)
        super().load_prepare()  # type: ignore[misc]


class _WebPFile(_OneFrame, WebPImagePlugin.WebPImageFile):
    pass


class _AvifFile(_OneFrame, AvifImagePlugin.AvifImageFile):
    pass


@contextmanager
def open_image(
    source: bytes | TiffPage | Image.Image, policy: Policy, *, animation: bool = False
) -> Iterator[Image.Image]:
    """Give the image with its size checked, and report any failure on it as bad input.

    Only its first frame can be loaded, unless it is a WebP that is opened as an `animation`.
    """
    name, head = "PIL", b""
    if isinstance(source, TiffPage):
        head, source = source.head, source.data
    if isinstance(source, bytes):
        name = image_format(source) or ""
        if not name:
            raise wrong_format(source, "an image")
    try:
        image = (
            _open(name, _Blocks(source, head), animation) if isinstance(source, bytes) else source
        )
        if 0 in image.size:
            raise MediaError("the image is empty")
        what = "video" if animation else "image"
        check_pixels(image.width, image.height, what, policy, reducible=name == "JPEG")
        yield image
    except MediaError:
        raise
    except Image.DecompressionBombError as error:
        raise MediaError("the image is over the decoder's limit on pixels") from error
    except Exception as error:  # Pillow's readers fail with nearly every built-in type.
        if _UNSUPPORTED.search(str(error)):
            raise MediaError(f"this kind of {name} image is not supported") from error
        raise MediaError(f"the {name} image is truncated or damaged") from error


def _open(name: str, file: io.BytesIO, animation: bool) -> Image.Image:
    # `Image.open` would depend on Pillow's global registry, which HEIC would have to be added to,
    # and on its global size limit.
    match name:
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

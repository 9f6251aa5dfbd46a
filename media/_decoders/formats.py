"""Telling what a file is from its first bytes, to pick a decoder or to explain a refusal."""

import re

from media._errors import MediaError

_IMAGES = (
    ("JPEG", rb"\xff\xd8\xff"),
    ("PNG", rb"\x89PNG"),
    ("GIF", rb"GIF8[79]a"),
    ("WebP", rb"RIFF....WEBP"),
    ("BMP", rb"BM.{12}[\x0c-\x7c]\0\0\0"),
    ("TIFF", rb"II[*+]\0|MM\0[*+]"),
    ("AVIF", rb"....ftyp(?:....){0,8}avi[fs]"),
    ("HEIC", rb"....ftyp(?:hei[cxms]|hev[cxms]|mif1|msf1)"),
)
_OTHERS = (
    ("a PDF document", rb"%PDF-"),
    ("a PostScript document", rb"%!PS|\xc5\xd0\xd3\xc6"),
    ("an HTML page", rb"(?i)\s*(?:<[?!][^>]*>\s*)*<(?:!doctype html|html|head|body|title|h1)"),
    ("an SVG drawing", rb"(?i)\s*(?:<[?!].*)?<svg"),
    ("an XML document", rb"\s*<\?xml"),
    ("a playlist", rb"#EXTM3U|ffconcat"),
    ("a JSON document", rb'\s*(?:\{\s*"|\[\s*[{"])'),
    ("a ZIP archive", rb"PK\x03\x04"),
    ("a sound file", rb"RIFF....WAVE|ID3|fLaC|....ftypM4A"),
    ("a video or sound file", rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI |OggS"),
    ("a video or sound file", rb"\x30\x26\xb2\x75|FLV\x01|\0\0\x01[\xba\xb3]"),
    ("plain text", rb"[\t\r\n -~]+\Z"),
)


def image_format(data: bytes) -> str | None:
    """Name the supported image format that `data` starts like, if any."""
    return _first_match(_IMAGES, data[:64])


def is_pdf(data: bytes) -> bool:
    """Say whether `data` starts like a PDF. As in viewers, 1,024 bytes of junk may come first."""
    return b"%PDF-" in data[: 1024 + 5] and not image_format(data)


def wrong_format(data: bytes, expected: str) -> MediaError:
    """Build the error for `data` that cannot be opened as `expected`, such as "an image"."""
    if not data:
        return MediaError(f"expected {expected}, but the file is empty")
    if name := image_format(data):
        return MediaError(f"expected {expected}, but the file is an image ({name})")
    found = _first_match(_OTHERS, data[:1024].removeprefix(b"\xef\xbb\xbf"))
    return MediaError(f"expected {expected}, but the file is {found or 'in no supported format'}")


def is_container(data: bytes) -> bool:
    """Say whether `data` starts like a supported video or sound file."""
    return (_first_match(_OTHERS, data[:64]) or "").endswith("sound file")


def _first_match(signatures: tuple[tuple[str, bytes], ...], head: bytes) -> str | None:
    return next((name for name, start in signatures if re.match(start, head, re.DOTALL)), None)

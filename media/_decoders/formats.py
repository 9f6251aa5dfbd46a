"""Telling what a file is from its first bytes, to pick a decoder or to explain a refusal.

Only the start of a file is read, so any thread may call these functions.
"""

import codecs
import re

from media._errors import MediaError

_IMAGE_SIGNATURES = (
    ("JPEG", rb"\xff\xd8\xff"),
    ("PNG", rb"\x89PNG"),
    ("GIF", rb"GIF8[79]a"),
    ("WebP", rb"RIFF....WEBP"),
    ("BMP", rb"BM.{12}[\x0c-\x7c]\0\0\0"),
    ("TIFF", rb"II[*+]\0|MM\0[*+]"),
    ("AVIF", rb"....ftyp(?:....){0,8}avi[fs]"),
    ("HEIC", rb"....ftyp(?:hei[cxms]|hev[cxms]|mif1|msf1)"),
)
_AUDIO = "an audio file"
_VIDEO_OR_AUDIO = "a video or audio file"
_OTHER_SIGNATURES = (
    ("a PDF document", rb"%PDF-"),
    ("a PostScript document", rb"%!PS|\xc5\xd0\xd3\xc6"),
    ("an HTML page", rb"(?i)\s*(?:<[?!][^>]*>\s*)*<(?:!doctype html|html|head|body|title|h1)"),
    ("an SVG drawing", rb"(?i)\s*(?:<[?!].*)?<svg"),
    ("an XML document", rb"\s*<\?xml"),
    ("a playlist", rb"#EXTM3U|ffconcat"),
    ("a JSON document", rb'\s*(?:\{\s*"|\[\s*[{"])'),
    ("a ZIP archive", rb"PK\x03\x04"),
    (_AUDIO, rb"RIFF....WAVE|ID3|fLaC|....ftypM4A"),
    (_VIDEO_OR_AUDIO, rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI |OggS"),
    (_VIDEO_OR_AUDIO, rb"\x30\x26\xb2\x75|FLV\x01|\0\0\x01[\xba\xb3]"),
    ("plain text", rb"[\t\r\n -~]+\Z"),
)
# These formats have signatures too weak to name a file by in an error.
_BARE_AUDIO = (
    rb"\0*\xff[\xe0-\xfd]|FORM....AIF|caff|#!AMR|riff\x2e\x91|(?:RF64|BW64|RIFX)....WAVE"
    rb"|OggS.{24}(?:OpusHead|\x01vorbis|\x7fFLAC|Speex)"
)
_BARE_VIDEO = rb"....(?:moov|mdat|wide|free|skip|styp)"
# A capture of MPEG-TS may start in mid-packet. A packet has 188, 192 or 204 bytes.
_TRANSPORT_STREAM = rb".{0,203}?G(?:(?:.{187}G){2}|(?:.{191}G){2}|(?:.{203}G){2})"


def image_format(data: bytes) -> str | None:
    """Name the supported image format that `data` starts like, if any."""
    return _first_match(_IMAGE_SIGNATURES, data[:64])


def is_pdf(data: bytes) -> bool:
    """Say whether `data` starts like a PDF. As in viewers, 1,024 bytes of junk may come first."""
    return b"%PDF-" in data[: 1024 + 5] and not image_format(data)


def wrong_format(data: bytes, expected: str) -> MediaError:
    """Build the error for `data` that cannot be opened as `expected`, such as "an image"."""
    if not data:
        return MediaError(f"expected {expected}, but the file is empty")
    name = image_format(data)
    if name is not None:
        return MediaError(f"expected {expected}, but the file is an image ({name})")
    head = data[:1024].removeprefix(codecs.BOM_UTF8)
    description = _first_match(_OTHER_SIGNATURES, head) or "in no supported format"
    return MediaError(f"expected {expected}, but the file is {description}")


def is_container(data: bytes) -> bool:
    """Say whether `data` starts like a supported video or audio file."""
    return _first_match(_OTHER_SIGNATURES, data[:64]) in (_AUDIO, _VIDEO_OR_AUDIO)


def stored_type(data: bytes) -> str:
    """Return the media type of a file that starts so, or raise if no decoder could read it.

    A container is called a video, unless its first bytes say that it has only audio.
    """
    name = image_format(data)
    if name is not None:
        return f"image/{name.lower()}"
    if is_pdf(data):
        return "application/pdf"
    if _first_match(_OTHER_SIGNATURES, data[:64]) == _AUDIO or re.match(_BARE_AUDIO, data, re.S):
        return "audio/*"
    if is_container(data) or re.match(_BARE_VIDEO, data, re.S):
        return "video/*"
    if re.match(_TRANSPORT_STREAM, data, re.S) and not data.isascii():
        return "video/*"
    raise wrong_format(data, "a video, an image, a PDF or audio")


def _first_match(signatures: tuple[tuple[str, bytes], ...], head: bytes) -> str | None:
    for name, pattern in signatures:
        if re.match(pattern, head, re.DOTALL):
            return name
    return None

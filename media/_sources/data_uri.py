"""Data URIs, as real clients write them."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import pybase64

from media._errors import MediaError
from media._policy import Policy, check_bytes
from media._pool import check_cancelled

BLOCK = 2**18  # Characters handled at a time: short holds of the GIL, and no whole copies.
_MAX_HEADER = 1024
# The first comma ends it, except among the codecs that a browser's recorder lists without escapes.
_HEADER = re.compile(r"(?>[^,]*?;\s*codecs=)[^;]*+(?=;[^,]*base64)[^,]*,|[^,]*,", re.I)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f\v"


def decode_data_uri(uri: str, policy: Policy) -> bytes:
    """Return the bytes in `uri`. Its media type is ignored: decoders go by the content."""
    if not (header := _HEADER.match(uri, 0, _MAX_HEADER)):
        raise MediaError("the data URI has no comma; expected data:<type>;base64,<data>")
    comma = header.end() - 1
    is_base64 = "base64" in (field.strip() for field in uri[:comma].lower().split(";"))

    def blocks() -> Iterator[bytes]:
        unescaped = _unescape(uri, comma + 1)
        return _decode_base64(unescaped) if is_base64 else unescaped

    characters = len(uri) - comma - 1
    if (characters * 3 // 4 if is_base64 else characters) > policy.max_media_bytes:
        # Line breaks and escapes may account for the excess, so measure without keeping anything.
        size = 0
        for block in blocks():
            size += len(block)
            check_bytes(size, "data URI", policy)
    data = io.BytesIO()
    data.writelines(blocks())
    return data.getvalue()


def _unescape(uri: str, start: int) -> Iterator[bytes]:
    while start < len(uri):
        check_cancelled()
        end = start + BLOCK
        if (split_escape := uri.find("%", end - 2, end)) >= 0:
            end = split_escape
        text = uri[start:end]
        if not text.isascii():
            raise MediaError("the data URI holds characters that are not ASCII")
        yield unquote_to_bytes(text) if "%" in text else text.encode()
        start = end


def _decode_base64(blocks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        text = rest + block.translate(_FROM_URL_SAFE, _WHITESPACE)
        digits = text.rstrip(b"=")
        whole = len(digits) - len(digits) % 4
        # One "=" is carried over, so that data after the padding is an error in any block.
        rest = text[whole : len(digits) + 1]
        yield _decode_digits(digits[:whole])
    yield _decode_digits(rest.rstrip(b"="))


def _decode_digits(digits: bytes) -> bytes:
    if b"=" not in digits:
        with suppress(ValueError):
            return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    raise MediaError("the data URI is not valid base64")

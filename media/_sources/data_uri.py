"""Decoding data URIs as real clients write them. It runs on a worker thread."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import pybase64

from media._errors import MediaError
from media._policy import Policy, check_bytes
from media._pool import check_cancelled

# Handling this many characters at a time holds the GIL only briefly, and never copies a whole URI.
CHUNK_SIZE = 2**18
MAX_HEADER_LENGTH = 1024  # This many characters may come before the data.
# The first comma ends the header, except among the codecs that a browser's recorder lists without
# escapes, as in "data:video/webm;codecs=vp8,opus;base64,".
_HEADER = re.compile(r"(?>[^,]*?;\s*codecs=)[^;]*+(?=;[^,]*base64)[^,]*,|[^,]*,", re.I)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f\v"


def decode_data_uri(uri: str, policy: Policy) -> bytes:
    """Return the bytes in `uri`. Its media type is ignored, as decoders go by the content."""
    header = _HEADER.match(uri, 0, MAX_HEADER_LENGTH)
    if header is None:
        raise MediaError("the data URI has no comma; expected data:<type>;base64,<data>")
    data_start = header.end()
    header_fields = uri[: data_start - 1].lower().split(";")
    is_base64 = any(field.strip() == "base64" for field in header_fields)

    def decoded_chunks() -> Iterator[bytes]:
        unescaped = _unescape(uri, data_start)
        return _decode_base64(unescaped) if is_base64 else unescaped

    num_characters = len(uri) - data_start
    max_size = num_characters * 3 // 4 if is_base64 else num_characters
    if max_size > policy.max_media_bytes:
        # Line breaks and escapes may account for the excess, so measure without keeping anything.
        size = 0
        for chunk in decoded_chunks():
            size += len(chunk)
            check_bytes(size, "data URI", policy)
    data = io.BytesIO()
    data.writelines(decoded_chunks())
    return data.getvalue()


def _unescape(uri: str, start: int) -> Iterator[bytes]:
    """Yield the URI from `start` on in chunks, with its percent escapes decoded."""
    while start < len(uri):
        check_cancelled()
        end = start + CHUNK_SIZE
        split_escape = uri.find("%", end - 2, end)
        if split_escape >= 0:  # The chunk would end inside an escape, so the next one takes it.
            end = split_escape
        text = uri[start:end]
        if not text.isascii():
            raise MediaError("the data URI holds characters that are not ASCII")
        yield unquote_to_bytes(text) if "%" in text else text.encode()
        start = end


def _decode_base64(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decode standard or URL-safe base64, which may hold whitespace and lack its padding."""
    carried = b""
    for chunk in chunks:
        text = carried + chunk.translate(_FROM_URL_SAFE, _WHITESPACE)
        digits = text.rstrip(b"=")
        # Only whole groups of four digits are decoded now. The rest is carried over with one "=",
        # if there is one, so that data after the padding is an error in any chunk.
        groups_end = len(digits) - len(digits) % 4
        carried = text[groups_end : len(digits) + 1]
        yield _decode_digits(digits[:groups_end])
    yield _decode_digits(carried.rstrip(b"="))


def _decode_digits(digits: bytes) -> bytes:
    """Decode base64 digits that have no padding."""
    if b"=" not in digits:
        padding = b"=" * (-len(digits) % 4)
        with suppress(ValueError):
            return pybase64.b64decode(digits + padding, validate=True)
    raise MediaError("the data URI is not valid base64")

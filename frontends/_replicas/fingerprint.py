"""Hashes what a replica may have cached of a request. Any thread may use this module.

There is a hash for each media item, wherever it stands, and for some prefixes of the prompt. The
parent has no tokenizer, so it takes the strings of the body for the prompt, and only estimates
their tokens. A wrong guess costs a cache miss, and never changes a reply.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3
from cachetools import LRUCache

# These fields hold the prompt, on one route or another.
_PROMPT_FIELDS = ("messages", "input", "prompt", "query", "documents", "text_input", "inputs")
# These hold media beside it, or in place of it.
_MEDIA_FIELDS = ("content", "image_url", "multi_modal_data")
# What these hold is the same for many requests. It keeps prefixes apart, but gets no hash itself.
_PREAMBLE_FIELDS = ("model", "cache_salt", "tools", "system", "instructions")
_PREAMBLE_ROLES = ("system", "developer")
# A string under one of these keys is a URL, a path, base64 or a file's id.
_MEDIA_KEYS = frozenset(
    [
        "url",
        "data",
        "file_data",
        "file_id",
        "file_url",
        "image",
        "image_url",
        "video",
        "video_url",
        "audio",
        "audio_url",
    ]
)
_TOKENS_PER_MEDIA_ITEM = 1024
_BYTES_PER_TOKEN = 4
_MIN_BLOCK_BYTES = 256
_MAX_VALUES = 8192  # No more of a body's values are read, so the time does not depend on them.
_MAX_RECENT_HASHES = 1 << 15


class ContentHash(NamedTuple):
    """Names a media item or a prefix, with the tokens of work that a cache hit would save."""

    digest: bytes
    num_tokens: int


class RecentHashes:
    """Remembers the hashes that one replica's process was sent last. It is for the event loop."""

    def __init__(self) -> None:
        self._digests: LRUCache[bytes, None] = LRUCache(_MAX_RECENT_HASHES)

    def add(self, hashes: Iterable[ContentHash]) -> None:
        for digest, _ in hashes:
            self._digests[digest] = None

    def num_known_tokens(self, hashes: Iterable[ContentHash]) -> int:
        """Return the tokens of those hashes that the replica has been sent."""
        return sum(num_tokens for digest, num_tokens in hashes if digest in self._digests)


def fingerprint(body: Mapping[str, Any], tenant: str) -> list[ContentHash]:
    """Return the hashes of a request. No two tenants have one in common."""
    preamble = [tenant, *(body.get(name) for name in _PREAMBLE_FIELDS)]
    prompt = {}
    for name in (*_MEDIA_FIELDS, *_PROMPT_FIELDS):
        value = body.get(name)
        if isinstance(value, list):
            num_system_messages = _count_system_messages(value)
            preamble.append(value[:num_system_messages])
            value = value[num_system_messages:]
        prompt[name] = value

    prefixes = _Prefixes(msgspec.json.encode(preamble))
    media_hashes = set()
    for key, value in islice(_values(prompt, ""), _MAX_VALUES):
        if isinstance(value, str) and key in _MEDIA_KEYS:
            digest = _media_digest(value, tenant)
            media_hashes.add(ContentHash(digest, _TOKENS_PER_MEDIA_ITEM))
            prefixes.extend(digest)
        elif isinstance(value, str):
            prefixes.extend(value.encode())
        elif isinstance(value, int):  # A prompt may be given as token ids.
            prefixes.extend((value % 2**32).to_bytes(_BYTES_PER_TOKEN))
    return [*media_hashes, *prefixes.hashes]


class _Prefixes:
    """Hashes a text at fixed lengths. They grow apart, so that a long text has few hashes."""

    def __init__(self, preamble: bytes) -> None:
        self.hashes: list[ContentHash] = []
        self._hasher = blake3(preamble)
        self._length = 0
        self._block_start = 0

    def extend(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            block_bytes = max(_MIN_BLOCK_BYTES, self._block_start // 8)
            block_end = self._block_start + block_bytes
            taken = rest[: block_end - self._length]
            rest = rest[len(taken) :]
            self._hasher.update(taken)
            self._length += len(taken)
            if self._length == block_end:
                self.hashes.append(
                    ContentHash(self._hasher.digest(), block_bytes // _BYTES_PER_TOKEN)
                )
                self._block_start = block_end


def _count_system_messages(messages: list[Any]) -> int:
    """Return how many system messages the list starts with."""
    for count, message in enumerate(islice(messages, _MAX_VALUES)):
        if not isinstance(message, dict) or message.get("role") not in _PREAMBLE_ROLES:
            return count
    return len(messages)


def _values(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield a JSON value and all within it, in order, each with the nearest key above it."""
    yield key, value
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _values(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from _values(inner, key)


def _media_digest(text: str, tenant: str) -> bytes:
    """Hash what identifies a media item: its base64, or its URL without a range of time."""
    start = text.find(",") + 1 if text.startswith("data:") else 0
    end = text.find("#") if "#" in text else len(text)
    hasher = blake3(msgspec.msgpack.encode(("media", tenant)))
    hasher.update(text[start:end].encode())
    return hasher.digest()
